"""Start-up passes over dummy sequences, to size the step, the graphs and the KV pool."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from denoised.worker.config.card import ModelCard
from denoised.worker.config.options import EngineOptions
from denoised.worker.config.params import ResolvedParams
from denoised.worker.engine.cuda_graphs import GRAPH_SIZES, CudaGraphRunner
from denoised.worker.engine.forward_batch import build_batch
from denoised.worker.engine.kv_cache import WindowPool
from denoised.worker.engine.memory import free_gpu_bytes, unless_out_of_memory
from denoised.worker.engine.model_runner import ModelRunner
from denoised.worker.engine.scheduler import prefill_chunk
from denoised.worker.errors import LoadError
from denoised.worker.kernels.batch import PAGE
from denoised.worker.sampling.metadata import CHUNK_LOGITS
from denoised.worker.sampling.step import Candidates, Controls, Span, StepInput
from denoised.worker.sampling.unmask import ENTROPY_ORDER

_CPU_ROWS, _GPU_ROWS = 1024, 8192
_STEP_SHARE = 1 / 3  # of what the weights leave free on a GPU
_GRAPH_SHARE = 1 / 8  # of what the step then leaves
_GRAPH_OVERHEAD = 512 << 20  # a guess at what the driver needs for the larger graphs
_LEAST_GRAPH_ROWS, _LEAST_GRAPH_LOGIT_ROWS = 1024, 64  # `pool_bytes` always leaves room for these
_WINDOW_SHARE = 2 / 3  # of the KV pool's bytes, for sliding layers
_CPU_CONDITIONED_LOGITS = 2**26  # one canvas of DiffusionGemma
_MIN_ROWS = 256
_MIN_CHUNK_LOGITS = 2**22
_DUMMY_LENGTH = 256
_COSTLIEST = ResolvedParams(temperature=0.5, max_tokens=1, top_p=0.9, unmask_order=ENTROPY_ORDER)
_COSTLIEST_PROCESSED = replace(_COSTLIEST, min_p=0.01, typical_p=0.9)
_PROFILE_SLOTS = PAGE + _DUMMY_LENGTH


@dataclass(frozen=True)
class Sizes:
    rows: int  # in one pass
    logit_rows: int  # of those, the ones that pass through the head
    context_length: int
    chunk_logits: int = CHUNK_LOGITS  # that a logits processor copies at once
    step_bytes: int = 0  # what the largest step took on a GPU
    graph_rows: int = 0  # the most `rows` and `logit_rows` that CUDA graphs take
    graph_logit_rows: int = 0
    graph_bytes: int = 0  # set aside for them, beyond `memory.GRAPH_BYTES`
    pages: int = 0
    window_pages: int = 0  # of sliding layers, if they keep only their window


def choose_sizes(runner: ModelRunner, card: ModelCard, options: EngineOptions) -> Sizes:
    """Share the free memory out to the step, the KV pool and the graphs, in that order of need.

    Raises LoadError if no job fits.
    """
    if runner.device.type == "cpu":
        rows = options.max_step_tokens or _CPU_ROWS
        # Self-conditioning doubles the logits' memory, and more rows of them gain a CPU nothing.
        most = _CPU_CONDITIONED_LOGITS // card.vocab_size if runner.model.conditioning else rows
        sizes = Sizes(rows, min(rows, most), card.context_length)
    else:
        sizes = _fit_step(runner, card, options)
    plain = _fit_pool(runner, card, options, sizes)
    if not isinstance(runner, CudaGraphRunner):
        return plain
    for with_graphs in _graph_choices(runner, card, options, sizes):
        with suppress(LoadError):
            chosen = _fit_pool(runner, card, options, with_graphs)
            if chosen.context_length == plain.context_length:
                return chosen
    return _with_graphs(plain, _LEAST_GRAPH_ROWS, _LEAST_GRAPH_LOGIT_ROWS)


def _with_graphs(sizes: Sizes, rows: int, logit_rows: int, graph_bytes: int = 0) -> Sizes:
    rows, logit_rows = min(rows, sizes.rows), min(logit_rows, sizes.logit_rows)
    return replace(sizes, graph_rows=rows, graph_logit_rows=logit_rows, graph_bytes=graph_bytes)


def _graph_choices(
    runner: ModelRunner, card: ModelCard, options: EngineOptions, sizes: Sizes
) -> Iterator[Sizes]:
    """Ever smaller limits for the graphs, with their memory, that fit in the graphs' share."""
    largest = _with_graphs(sizes, GRAPH_SIZES[-1], GRAPH_SIZES[-1])
    if runner.device.type == "cpu":
        yield largest
        return
    # Graphs keep a pool of their own, which holds what this step takes. They process no logits.
    rows, logit_rows = largest.graph_rows, largest.graph_logit_rows
    step = replace(sizes, rows=rows, logit_rows=logit_rows, chunk_logits=0)
    if (taken := _measure(runner, partial(profile_step, runner, card, step))) is None:
        return
    asked = (options.kv_tokens or 0) * runner.model.slot_bytes
    allowed = (runner.pool_bytes(1, sizes.step_bytes) - asked) * _GRAPH_SHARE
    taken += _GRAPH_OVERHEAD
    while True:
        if taken <= allowed:
            yield _with_graphs(sizes, max(rows, _LEAST_GRAPH_ROWS), logit_rows, taken)
        rows, logit_rows, taken = rows // 2, logit_rows // 2, taken // 2
        if logit_rows <= _LEAST_GRAPH_LOGIT_ROWS:
            return


def _fit_pool(runner: ModelRunner, card: ModelCard, options: EngineOptions, sizes: Sizes) -> Sizes:
    """Add the KV pool's sizes, and shorten the context to them."""
    model = runner.model
    one_window = _pages_for_a_window(model.window, card, sizes.rows)
    if options.kv_tokens:
        pages = -(-options.kv_tokens // PAGE)
        window_pages = min(pages, options.max_batch * one_window)
    else:
        room = runner.pool_bytes(options.kv_share, sizes.step_bytes + sizes.graph_bytes)
        sequences = (
            2 if "cfg_scale" in card.decoding.traits.parameters else 1
        )  # a guided job holds two
        useful = options.max_batch * sequences * -(-sizes.context_length // PAGE)
        pages, window_pages = min(useful, room // max(1, model.slot_bytes * PAGE)), 0
        if one_window:
            window_bytes = model.window_slot_bytes * PAGE
            share = max(one_window, int(room * _WINDOW_SHARE) // window_bytes)
            window_pages = min(share, options.max_batch * one_window, pages)
            rest = room - window_pages * window_bytes
            pages = min(useful, rest // (model.slot_bytes * PAGE - window_bytes))
    if pages < 1:
        raise LoadError("The KV pool is too small for any job. Free memory, or raise --kv-tokens.")
    # Any job that is accepted must fit in the pool alone, so that none fails for want of pages.
    context = min(pages * PAGE, sizes.context_length)
    if 0 < window_pages < one_window:
        context = min(context, window_pages * PAGE)
    return replace(sizes, pages=pages, window_pages=window_pages, context_length=context)


def _pages_for_a_window(window: int | None, card: ModelCard, rows: int) -> int:
    """The most pages that one job holds in sliding layers, or 0 if they keep every position."""
    if window is None or not card.decoding.traits.random_canvas:  # others may go back in a text
        return 0
    block = card.family_defaults["block_size"]
    return WindowPool.most_pages(window, max(prefill_chunk(rows), block, card.image_tokens) + block)


def _fit_step(runner: ModelRunner, card: ModelCard, options: EngineOptions) -> Sizes:
    """Start from a full batch, and halve the step until its profile run fits its share."""
    runner.allocate(_PROFILE_SLOTS)
    rows = options.max_step_tokens or _GPU_ROWS
    logit_rows = min(rows, max(options.max_batch * card.block_size, 2 * _MIN_ROWS))
    free = free_gpu_bytes(runner.device)
    allowed = min(free * _STEP_SHARE, free - (options.kv_tokens or 0) * runner.model.slot_bytes)
    context, longest_bytes = _fit_longest(runner, card)
    # Halving the step would shrink neither of these.
    least_bytes = max(longest_bytes, _image_bytes(runner))
    sizes = Sizes(rows, logit_rows, context)
    while True:
        taken = _measure(runner, partial(profile_step, runner, card, sizes))
        smaller = _halved(sizes, keep_rows=options.max_step_tokens is not None)
        if taken is not None and (taken <= max(allowed, least_bytes) or smaller == sizes):
            return replace(sizes, step_bytes=max(taken, least_bytes))
        if smaller == sizes:
            raise torch.OutOfMemoryError(f"A step of {sizes.rows} rows ran out of memory")
        sizes = smaller


def _fit_longest(runner: ModelRunner, card: ModelCard) -> tuple[int, int]:
    """The longest context whose first pass fits beside its keys, and that pass's bytes."""
    length = card.context_length
    if not card.decoding.traits.full_attention:  # its prompts are prefilled in chunks
        return length, 0
    while True:
        taken = _measure(runner, partial(profile_longest, runner, card, length))
        cache_bytes = length * runner.model.slot_bytes
        if taken is not None and cache_bytes <= runner.pool_bytes(1, taken):
            return length, taken
        if length <= _MIN_ROWS:
            raise torch.OutOfMemoryError(f"A sequence of {length} tokens ran out of memory")
        length = length * 3 // 4


def _image_bytes(runner: ModelRunner) -> int:
    """What the vision tower takes for one image. It has finished before the layers begin."""
    if (vision := runner.model.vision) is None:
        return 0
    if (taken := _measure(runner, vision.profile)) is None:
        raise torch.OutOfMemoryError("An image ran out of memory, which --no-images avoids")
    return taken


def _measure(runner: ModelRunner, run: Callable[[], None]) -> int | None:
    """The bytes that a profile run takes on the GPU, or None if it runs out of memory."""

    def taken() -> int:
        before = free_gpu_bytes(runner.device)
        run()
        # torch keeps in its cache all that the run has used.
        return before - torch.cuda.mem_get_info(runner.device)[0]

    return unless_out_of_memory(taken)


def _halved(sizes: Sizes, *, keep_rows: bool) -> Sizes:
    def half(size: int, least: int) -> int:
        return max(size // 2, min(size, least))

    return replace(
        sizes,
        rows=sizes.rows if keep_rows else half(sizes.rows, _MIN_ROWS),
        logit_rows=half(sizes.logit_rows, _MIN_ROWS),
        chunk_logits=half(sizes.chunk_logits, _MIN_CHUNK_LOGITS),
    )


def profile_step(runner: ModelRunner, card: ModelCard, sizes: Sizes) -> None:
    """Run the costliest pass that these sizes allow. It overwrites the first pages."""
    rows, logit_rows = sizes.rows, sizes.logit_rows
    size = min(_DUMMY_LENGTH, card.context_length, rows)
    if card.decoding.traits.random_canvas:
        size = min(size, card.family_defaults["block_size"])
    sampled = -(-logit_rows // size)
    # Logits are processed a chunk at a time, so one full chunk takes the most memory.
    processed = min(sampled, -(-sizes.chunk_logits // (size * card.vocab_size)))
    seqs = [_processed_dummy(card, size, size)] * processed
    seqs += [dummy_sequence(card, size, size)] * (sampled - processed)
    seqs += [dummy_sequence(card, size, 0)] * (-(-rows // size) - sampled)  # prefills
    runner.run(build_batch(seqs, card.vocab_size, sizes.chunk_logits)).result()


def profile_longest(runner: ModelRunner, card: ModelCard, length: int) -> None:
    """Run a pass over one whole sequence, which full attention cannot split."""
    seq = _processed_dummy(card, length, min(length, card.family_defaults.get("block_size", 1)))
    runner.run(build_batch([seq], card.vocab_size)).result()


@dataclass
class DummySequence:
    step_input: StepInput | None
    page_tables: list[list[int]]
    params: ResolvedParams
    batch_slot: int | None = 0
    window_table: list[int] = field(default_factory=list)


def _processed_dummy(card: ModelCard, size: int, sampled: int) -> DummySequence:
    # With any adapter, all rows pass through LoRA, which on the head doubles the logits.
    params = replace(_COSTLIEST_PROCESSED, adapter_id=next(iter(card.adapters), None))
    return dummy_sequence(card, size, sampled, params, Controls(alternatives=1))


def dummy_sequence(
    card: ModelCard,
    size: int,
    sampled: int,
    params: ResolvedParams = _COSTLIEST,
    controls: Controls | None = None,
) -> DummySequence:
    tokens = [(7 * position + 1) % card.vocab_size for position in range(size)]
    canvas = card.decoding.traits.random_canvas and sampled > 0
    candidates = Candidates(range(sampled), range(sampled), quota=1, controls=controls)
    step_input = StepInput(
        [Span(0, tokens, [size] * size, canvas=canvas)], size, [candidates] if sampled else []
    )
    # A long sequence reuses the same few pages, as only its memory matters.
    pages = [1 + page % (_DUMMY_LENGTH // PAGE) for page in range(-(-size // PAGE))]
    return DummySequence(step_input, [pages], params)
