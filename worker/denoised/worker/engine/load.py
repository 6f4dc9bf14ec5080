"""Putting an engine together from the operator's options."""

from dataclasses import replace

import torch

from denoised.protocol.cpus import usable_cpus
from denoised.worker.card import ModelCard
from denoised.worker.decoding.decide import Decider
from denoised.worker.decoding.draws import Draws
from denoised.worker.defaults import validate_defaults
from denoised.worker.engine.core import Core
from denoised.worker.engine.graphs import GraphRunner
from denoised.worker.engine.memory import pool_bytes
from denoised.worker.engine.pages import PagePool
from denoised.worker.engine.runner import Runner
from denoised.worker.engine.scheduler import Scheduler
from denoised.worker.engine.trial import TRIAL_SLOTS, capture_checked, run_trial
from denoised.worker.errors import LoadError
from denoised.worker.kernels import cpu
from denoised.worker.kernels.backend import Backend
from denoised.worker.kernels.batch import PAGE
from denoised.worker.kernels.choose import choose_backend, use_int8
from denoised.worker.log import logger
from denoised.worker.models.load import Model, load_model
from denoised.worker.models.shards import Source
from denoised.worker.models.transformer import Transformer
from denoised.worker.options import EngineOptions

_STEP_ROWS = {"cpu": 1024, "cuda": 8192}


def load_core(options: EngineOptions, source: Source | None = None) -> Core:
    """Raises LoadError."""
    validate_defaults(options.defaults)
    # torch's own choice is the host's physical cores, or OMP_NUM_THREADS.
    torch.set_num_threads(options.threads or min(torch.get_num_threads(), usable_cpus()))
    backend = choose_backend(options.device, options.dtype)
    if options.quantize == "int8":
        use_int8(backend)
    max_rows = options.max_step_tokens or _STEP_ROWS[backend.device.type]
    if backend.device.type == "cpu":
        cpu.return_freed_memory()
    try:
        model, card = load_model(options, backend, source)
        runner = _runner(model, card, backend)
        pages = _allocate(runner, card, options, max_rows)
    except torch.OutOfMemoryError as error:
        raise LoadError(
            f"{options.model} does not fit on {backend.device}. Lower --max-step-tokens or "
            f"--kv-tokens, or quantize it. ({str(error).partition('. If')[0]})"
        ) from error
    context_length = _context_length(card, pages)  # first: checking the graphs writes to a page
    if isinstance(runner, GraphRunner):
        backend.checks["step"] = capture_checked(runner, card, max_rows)
    if backend.device.type == "cpu":
        cpu.keep_freed_memory()
    card = replace(
        card,
        context_length=context_length,
        kernels={operation: check.form for operation, check in backend.checks.items()},
    )
    logger().info(
        "model loaded",
        model=card.name,
        family=card.family,
        device=card.device,
        dtype=card.dtype,
        threads=torch.get_num_threads(),
        context_length=card.context_length,
        kv_tokens=pages * PAGE,
        tuned={name: form for name, form in card.kernels.items() if form != "plain"},
    )
    return Core(card, Scheduler(PagePool(pages), options.max_batch, max_rows), runner)


def _runner(model: Model, card: ModelCard, backend: Backend) -> Runner:
    end_ids = torch.tensor(card.end_ids, dtype=torch.long, device=backend.device)
    decider = Decider(backend.kernels, Draws(), card.mask_id, end_ids, model.logit_cap)
    if isinstance(model, Transformer) and backend.kernels.replayable:
        return GraphRunner(model, decider, backend.device)
    return Runner(model, decider, backend.device)


def _allocate(runner: Runner, card: ModelCard, options: EngineOptions, max_rows: int) -> int:
    """Give the model its KV pool, and return the number of pages."""
    model = runner.model
    if model.conditioning is not None:
        model.conditioning.allocate(options.max_batch * card.family_defaults["block_size"])
    if runner.device.type == "cuda":
        # torch keeps what the largest step used, so the memory then free is free for the pool.
        torch.cuda.empty_cache()
        model.allocate(TRIAL_SLOTS)
        run_trial(runner, card, max_rows)
    pages = _pool_pages(options, model, card, runner.device)
    model.allocate((pages + 1) * PAGE)
    return pages


def _sequences(card: ModelCard) -> int:
    return 2 if card.rules.strategy == "full" else 1  # a guided job has two


def _pool_pages(options: EngineOptions, model: Model, card: ModelCard, device: torch.device) -> int:
    if options.kv_tokens:
        return -(-options.kv_tokens // PAGE)
    useful = options.max_batch * _sequences(card) * -(-card.context_length // PAGE)
    room = pool_bytes(device, options.kv_share)
    return min(useful, room // max(1, model.slot_bytes * PAGE))


def _context_length(card: ModelCard, pages: int) -> int:
    """Any job that is accepted must fit in the pool alone, so that none fails for want of pages."""
    fits = pages // _sequences(card) * PAGE
    if fits < PAGE:
        raise LoadError("The KV pool is too small for any job. Free memory, or raise --kv-tokens.")
    if fits < card.context_length:
        logger().warning("the KV pool shortens the context", context=card.context_length, to=fits)
    return min(fits, card.context_length)
