"""Captures the CUDA graphs at start-up, and keeps those that match a step without them."""

from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from denoised.protocol.sampling import SamplingParams
from denoised.worker.config.card import ModelCard
from denoised.worker.config.params import ResolvedParams
from denoised.worker.config.resolve import resolve
from denoised.worker.engine.cuda_graphs import CudaGraphRunner, graph_size
from denoised.worker.engine.forward_batch import ForwardBatch, build_batch
from denoised.worker.engine.model_runner import LazyLogits, PendingOutput, device_batch, upload
from denoised.worker.engine.profile_run import Sizes, dummy_sequence
from denoised.worker.kernels.batch import PAGE
from denoised.worker.kernels.platform import SelfTestResult, run_self_test
from denoised.worker.kernels.self_test import relative_error
from denoised.worker.sampling.metadata import SamplingMetadata, SamplingRequest
from denoised.worker.sampling.step import Candidates, DraftNetwork
from denoised.worker.sampling.unmask import is_built_in

_WIDTH = PAGE - 3  # rows of a test's job: they fit in any KV pool, and always need padding


@torch.inference_mode()
def capture_checked(runner: CudaGraphRunner, card: ModelCard, sizes: Sizes) -> list[SelfTestResult]:
    """Capture the layers' graphs and then the sampler's, and drop either kind if it is wrong."""
    dtype = getattr(torch, card.dtype)

    def check_layers() -> SelfTestResult:
        measure = partial(_layers_error, runner, card, sizes.graph_rows)
        if (check := run_self_test("step", "cuda-graph", measure, dtype)).failure:
            runner.free_graphs()
        return check

    layers = check_layers()
    has_room = sizes.graph_logit_rows >= _job_rows(card)
    if layers.failure or not has_room or not _common_params(runner, card):
        return [layers]
    measure = partial(_sampler_error, runner, card, sizes.graph_logit_rows)
    sampler = run_self_test("sampler", "cuda-graph", measure, dtype)
    if sampler.failure:
        runner.sampler_graphs.clear()
        layers = check_layers()  # they share a pool and a stream with what has failed
    return [layers, sampler]


def _layers_error(runner: CudaGraphRunner, card: ModelCard, max_rows: int) -> float:
    """Compare a small and the largest graph of each kind with a direct pass of the same shapes."""
    size = min(_WIDTH, max_rows)

    def padded(rows: int, adapter_id: str | None, drafts_with: DraftNetwork | None) -> ForwardBatch:
        seq = dummy_sequence(card, size, size, ResolvedParams(adapter_id=adapter_id))
        seq.step_input = seq.step_input and replace(seq.step_input, drafts_with=drafts_with)
        return replace(build_batch([seq], card.vocab_size), sampling=None).padded(graph_size(rows))

    def error(batch: ForwardBatch) -> Tensor:
        runner.hidden.zero_()  # or a graph that writes nothing could pass
        runner.forward(batch, {"rows": np.zeros(1, np.int64)})
        replayed = runner.hidden[:size].cpu()
        inputs = upload(batch.model_arrays(), runner.device)
        return relative_error(
            replayed, runner.model.hidden(device_batch(batch, inputs))[:size].cpu()
        )

    kinds: list[tuple[str | None, DraftNetwork | None]]
    kinds = [(adapter_id, None) for adapter_id in [None, *card.adapters][:2]]
    if card.drafter or card.has_drafting_adapter:
        kinds.append((None, "drafter" if card.drafter else "adapter"))
    if not runner.replays:
        runner.capture(max_rows)
    errors = [error(padded(rows, *kind)) for kind, rows in product(kinds, (size, max_rows))]
    return float(torch.stack(errors).max())


def _common_params(runner: CudaGraphRunner, card: ModelCard) -> list[ResolvedParams]:
    """The kinds of job that get graphs, the cheapest first. All unmask as the model does."""
    default = resolve(SamplingParams(), card, rid="", prompt_tokens=1)
    if not is_built_in(default.unmask_order):  # a plugin's may wait for the device
        return []
    greedy = ResolvedParams(
        temperature=0,
        unmask_order=default.unmask_order,
        accept_factor=default.accept_factor,
        end_tokens_last=default.end_tokens_last,
    )
    kinds = [replace(greedy, temperature=t) for t in (0, *[1] * (default.temperature == 1), 0.7)]
    if runner.sampler.kernels.backend("floor").graph_safe:
        kinds.append(replace(kinds[-1], top_k=50, top_p=0.9))
    return kinds


def _job_rows(card: ModelCard) -> int:
    return card.block_size if card.decoding.traits.random_canvas else _WIDTH


def _sampling_batch(card: ModelCard, params: ResolvedParams, jobs: int) -> ForwardBatch:
    """A batch with no rows for the layers, whose jobs all sample the first hidden states."""
    rows, canvas = range(_job_rows(card)), card.decoding.traits.random_canvas
    candidates = Candidates(rows, rows, 2, 0.9, params.accept_factor, 0.1 if canvas else None)
    requests = [SamplingRequest(candidates, replace(params, seed=seed)) for seed in range(jobs)]
    return replace(
        build_batch([], card.vocab_size),
        sampling=SamplingMetadata(requests, card.vocab_size),
        conditioning_rows=1 + np.tile(rows, jobs) if canvas else None,
    )


def capture_sampler(runner: CudaGraphRunner, card: ModelCard, max_rows: int) -> None:
    examples = [_sampling_batch(card, kind, 1).sampling for kind in _common_params(runner, card)]
    runner.capture_sampler(list(filter(None, examples)), max_rows, card.block_size)


def _sampler_error(runner: CudaGraphRunner, card: ModelCard, max_rows: int) -> float:
    """Test a small graph of each kind, and a large one of the costliest kind."""
    capture_sampler(runner, card, max_rows)
    kinds = _common_params(runner, card)
    cases = [*product(kinds, [1]), (kinds[-1], max_rows // _job_rows(card))]
    generator, errors = torch.Generator().manual_seed(0), []
    for params, jobs in cases:
        states = runner.hidden[: _job_rows(card)]
        states.copy_(torch.randn(states.shape, generator=generator))
        errors += _compare_sampler(runner, _sampling_batch(card, params, jobs))
    return float(torch.stack(errors).max())


def _compare_sampler(runner: CudaGraphRunner, batch: ForwardBatch) -> list[Tensor]:
    """The share of positions that a graph decides otherwise, and the errors of its numbers."""
    graph, conditioning = runner.sampler_graph(batch), runner.model.conditioning
    assert graph is not None and batch.sampling is not None
    inputs = upload(batch.sampling_arrays(), runner.device)

    def outcome(pending: PendingOutput) -> tuple[Tensor, list[Tensor]]:
        decisions = list(filter(None, pending.result()))
        assert len(decisions) == len(inputs["cells"]), "its logits are not finite"
        choices = torch.tensor([[d.tokens, d.best, d.accepted] for d in decisions])
        numbers = [torch.tensor([d.confidences for d in decisions])]
        if conditioning is not None:
            numbers.append(conditioning.recall(inputs["conditioning_rows"]).cpu())
        return choices, numbers

    pending = runner.replay_sampler(graph, batch)
    choices, numbers = outcome(pending)
    assert isinstance(pending.logits, LazyLogits)
    logits = pending.logits.compute()[: len(inputs["rows"])]
    plain = runner.sample(logits, batch.sampling, inputs).packed
    expected_choices, expected = outcome(PendingOutput(plain, logits, batch.sampling))
    differing = (choices != expected_choices).any(1).double().mean()
    return [differing, *map(relative_error, numbers, expected)]
