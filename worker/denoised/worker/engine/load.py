"""Builds an engine from the operator's options."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from denoised.runtime.logs import logger
from denoised.runtime.machine import usable_cpus
from denoised.worker.config.card import ModelCard
from denoised.worker.config.options import EngineOptions
from denoised.worker.engine.core import EngineCore
from denoised.worker.engine.cuda_graphs import CudaGraphRunner
from denoised.worker.engine.defaults import validate_defaults
from denoised.worker.engine.drafting import DraftPlanner
from denoised.worker.engine.executor import InProcessExecutor
from denoised.worker.engine.graph_checks import capture_checked
from denoised.worker.engine.kv_cache import PagePool, WindowPool
from denoised.worker.engine.load_model import Model, load_model
from denoised.worker.engine.memory import (
    GRAPH_BYTES,
    free_gpu_bytes,
    keep_freed_memory,
    return_freed_memory,
)
from denoised.worker.engine.model_runner import ModelRunner
from denoised.worker.engine.profile_run import Sizes, choose_sizes
from denoised.worker.engine.ranks.leader import Leader
from denoised.worker.engine.ranks.runner import GroupRunner
from denoised.worker.engine.scheduler import Scheduler
from denoised.worker.errors import LoadError
from denoised.worker.kernels.batch import PAGE
from denoised.worker.kernels.platform import Platform, choose_platform, use_int8
from denoised.worker.models.checkpoint import Source
from denoised.worker.models.transformer import Transformer
from denoised.worker.sampling.draws import Draws
from denoised.worker.sampling.sampler import Sampler
from denoised.worker.sampling.unmask import check_orders


def load_core(
    options: EngineOptions, source: Source | None = None, leader: Leader | None = None
) -> EngineCore:
    """Choose the kernels, load the model and size the KV pool. Raises LoadError.

    Under `tensor_parallel`, the other ranks are the `leader`'s. With none, they end with the core.
    """
    validate_defaults(options.defaults)
    check_orders()
    if leader or options.tensor_parallel == 1:
        return _load_core(options, source, leader)
    leader = Leader(options)
    try:
        core = _load_core(options, source, leader)
    except BaseException:
        leader.stop()
        raise
    weakref.finalize(core.executor, leader.stop)
    return core


def prepare_platform(options: EngineOptions, device: str) -> Platform:
    """Set this rank's threads, and choose its kernels. Raises LoadError."""
    if options.reference_kernels and (options.quantize != "none" or options.fp8_head):
        flag = "--fp8-head" if options.fp8_head else "--quantize"
        raise LoadError(f"{flag} needs the tuned kernels, so leave out --reference-kernels.")
    # torch's own choice is the host's physical cores, or OMP_NUM_THREADS.
    threads = options.threads or min(torch.get_num_threads(), usable_cpus())
    torch.set_num_threads(max(1, threads // options.tensor_parallel))
    platform = choose_platform(device, options.dtype, options.reference_kernels)
    if options.quantize == "int8":
        use_int8(platform)
    if platform.device.type == "cpu":
        return_freed_memory()
    return platform


@contextmanager
def refusing_too_large(options: EngineOptions, platform: Platform) -> Iterator[None]:
    """Turn running out of memory during the block into a LoadError."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise LoadError(
            f"{options.model} does not fit on {platform.device}. Free memory there, quantize it, "
            "raise --tensor-parallel, or lower any --max-step-tokens or --kv-tokens that you gave. "
            f"({str(error).partition('. If')[0]})"
        ) from error


def _load_core(options: EngineOptions, source: Source | None, leader: Leader | None) -> EngineCore:
    platform = prepare_platform(options, leader.devices[0] if leader else options.device)
    with refusing_too_large(options, platform):
        model, card = load_model(options, platform, source, leader)
        runner = _make_runner(model, card, platform, leader)
        sizes = _allocate(runner, card, options)
    on_gpu = _capture(runner, card, sizes, platform) if isinstance(runner, CudaGraphRunner) else {}
    if platform.device.type == "cpu":
        keep_freed_memory()
    card = replace(
        card,
        context_length=sizes.context_length,
        guided_context_length=sizes.pages // 2 * PAGE,
        kernels=platform.tuned_names(),
    )
    if platform.device.type == "cuda":
        on_gpu["gpu_peak_gb"] = round(torch.cuda.max_memory_reserved(platform.device) / 1e9, 2)
    logger().debug("kernels chosen", tuned=card.kernels)
    logger().info(
        "model loaded",
        model=card.name,
        family=card.family,
        device=card.device,
        dtype=card.dtype,
        threads=torch.get_num_threads(),
        context_length=card.context_length,
        kv_tokens=sizes.pages * PAGE,
        max_step_tokens=sizes.rows,
        kernels=" + ".join(dict.fromkeys(card.kernels.values())) or "reference",
        **on_gpu,
    )
    scheduler = Scheduler(PagePool(sizes.pages), options.max_batch, sizes.rows, sizes.logit_rows)
    if model.window and sizes.window_pages:
        scheduler.window_pool = WindowPool(sizes.window_pages, model.window)
    adaptive = card.decoding.traits.drafts_blocks and not options.always_draft
    drafts = DraftPlanner(adaptive=adaptive, has_drafter=card.drafter is not None)
    return EngineCore(card, scheduler, InProcessExecutor(runner, sizes.chunk_logits), drafts)


def _capture(
    runner: CudaGraphRunner, card: ModelCard, sizes: Sizes, platform: Platform
) -> dict[str, float]:
    """Capture and check the graphs. Returns their sizes, for the log."""
    on_gpu = platform.device.type == "cuda"
    free = free_gpu_bytes(platform.device) if on_gpu else 0
    platform.checks |= {check.operation: check for check in capture_checked(runner, card, sizes)}
    taken = free - free_gpu_bytes(platform.device) if on_gpu else 0
    return {
        "graph_rows": max([size for size, *_ in runner.replays], default=0),
        "graph_logit_rows": max(runner.sampler_graphs, default=0),
        "graph_gb": round(taken / 1e9, 2),
        "graph_planned_gb": round((GRAPH_BYTES + sizes.graph_bytes) / 1e9, 2),
    }


def _make_runner(
    model: Model, card: ModelCard, platform: Platform, leader: Leader | None
) -> ModelRunner:
    end_ids = torch.tensor(card.end_ids, dtype=torch.long, device=platform.device)
    sampler = Sampler(platform.kernels, Draws(), card.mask_id, end_ids, model.logit_cap)
    if isinstance(model, Transformer) and leader:
        return GroupRunner(model, sampler, platform.device, leader)
    if isinstance(model, Transformer) and platform.kernels.graph_safe:
        return CudaGraphRunner(model, sampler, platform.device)
    return ModelRunner(model, sampler, platform.device)


def _allocate(runner: ModelRunner, card: ModelCard, options: EngineOptions) -> Sizes:
    """Size the step, and give the model its KV pool."""
    model = runner.model
    if model.conditioning is not None:
        model.conditioning.allocate(options.max_batch * card.family_defaults["block_size"])
    sizes = choose_sizes(runner, card, options)
    runner.allocate((sizes.pages + 1) * PAGE, ((sizes.window_pages or sizes.pages) + 1) * PAGE)
    if sizes.context_length < card.context_length:
        logger().warning(
            "the context is shortened to fit in memory",
            context=card.context_length,
            to=sizes.context_length,
        )
    return sizes
