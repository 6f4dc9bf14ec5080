"""Choosing the device, the dtype and a backend for each operation.

A tuned backend is used only if it matches the reference kernel in a self-test.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from denoised.runtime.logs import logger
from denoised.worker.errors import LoadError
from denoised.worker.kernels import gpu
from denoised.worker.kernels.autotune import Autotuner, TimingCache, Workload
from denoised.worker.kernels.cpu import backends
from denoised.worker.kernels.interface import (
    INT4_OPERATIONS,
    OPERATIONS,
    REFERENCE,
    KernelBackend,
    Kernels,
)
from denoised.worker.kernels.reference import int4
from denoised.worker.kernels.reference.experts import Experts
from denoised.worker.kernels.reference.rowwise import Activation, Linear, StoredWeight
from denoised.worker.kernels.self_test import TOLERANCE, Sizes, coarsest_dtype, measure_error


@dataclass(frozen=True)
class SelfTestResult:
    """The outcome of one self-test, for logs and `denoised doctor`."""

    operation: str
    backend: str  # the name of the backend that is used
    error: float | None = None  # relative to the reference kernel
    failure: str | None = None  # why the reference kernel is used instead of a tuned backend


def _untested() -> dict[str, SelfTestResult]:
    return {operation: SelfTestResult(operation, REFERENCE) for operation in OPERATIONS}


@dataclass
class Platform:
    """A device, a dtype, and the kernels that were chosen for them."""

    device: torch.device
    dtype: torch.dtype
    kernels: Kernels = field(default_factory=Kernels)
    checks: dict[str, SelfTestResult] = field(default_factory=_untested)  # by operation
    row_fp8_fault: str | None = None  # why FP8 with a scale for each row must not run here
    # The 4-bit backends. Each scheme compiles anew, so they are tested only for a model's own.
    deferred: dict[str, KernelBackend] = field(default_factory=dict)
    tuner: Autotuner = field(default_factory=Autotuner)

    def tuned(self, *operations: str) -> bool:
        """Whether all these operations run on tuned backends."""
        return all(operation in self.kernels.tuned for operation in operations)

    def tuned_names(self) -> dict[str, str]:
        """The name of each backend that passed its self-test, by operation."""
        passed = [c for c in self.checks.values() if c.error is not None and not c.failure]
        return {check.operation: check.backend for check in passed}

    def try_backend(
        self, operation: str, backend: KernelBackend, sizes: Sizes | None = None
    ) -> None:
        """Use `backend` if it passes the self-test, and otherwise the reference kernel."""
        measure = partial(measure_error, operation, backend, self.device, self.dtype, sizes)
        check = run_self_test(
            operation, backend.name, measure, coarsest_dtype(operation, self.dtype)
        )
        self._use(backend, check)

    def retest(self, operation: str, sizes: Sizes) -> None:
        """Repeat an operation's self-test at other sizes, if it has a tuned backend."""
        if self.tuned(operation):
            self.try_backend(operation, self.kernels.backend(operation), sizes)

    def try_deferred(self, operation: str, sizes: Sizes | None = None) -> None:
        if operation in self.deferred:
            self.try_backend(operation, self.deferred[operation], sizes)

    def substitute(self, operation: str, source: str, label: str, **changes: Any) -> None:
        """Run `operation` on the backend of a quantized one, such as `int8_linear`."""
        backend = replace(self.kernels.backend(source), **changes)
        name = f"{label}, {backend.name}"
        check = replace(self.checks[source], operation=operation, backend=name)
        self._use(replace(backend, name=name), check)

    def _use(self, backend: KernelBackend, check: SelfTestResult) -> None:
        tuned = {**self.kernels.tuned, check.operation: backend}
        if check.failure:
            del tuned[check.operation]
        self.kernels, self.checks[check.operation] = Kernels.from_backends(tuned), check


def run_self_test(
    operation: str, name: str, measure: Callable[[], float], dtype: torch.dtype
) -> SelfTestResult:
    """Run a self-test, and warn if it fails. `measure` returns the backend's relative error."""
    error = None
    try:
        if (error := measure()) <= TOLERANCE[dtype]:  # false for NaN
            return SelfTestResult(operation, name, error)
        failure = f"{name} is off by {error:.2g}"
    except Exception as fault:  # whatever went wrong, the reference kernel can still serve
        failure = f"{name} raised {fault!r:.300}"
    gpu.require_working_device(f"{operation} ({name})")
    logger().warning("falling back to the reference kernel", operation=operation, reason=failure)
    return SelfTestResult(operation, REFERENCE, error, failure)


def choose_device(name: str) -> torch.device:
    """Resolve `--device`. Raises LoadError."""
    if name == "auto":
        name = "cuda" if gpu.has_usable_gpu() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    kind, _, index = name.partition(":")
    if kind != "cuda" or not (name == "cuda" or index.isdecimal()):
        raise LoadError(f"The device {name!r} is not one of auto, cpu, cuda and cuda:N.")
    if int(index or 0) >= (count := torch.cuda.device_count() if gpu.has_usable_gpu() else 0):
        raise LoadError(f"The device {name} is not there: torch sees {count} CUDA devices.")
    return torch.device("cuda", int(index or 0))


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """Resolve `--dtype`. `auto` is bfloat16 where the hardware multiplies it, else float32."""
    if name != "auto":
        return torch.float32 if name == "float32" else torch.bfloat16
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        native = backends.has_bfloat16()
    return torch.bfloat16 if native else torch.float32


def choose_platform(device_name: str, dtype_name: str, reference: bool = False) -> Platform:
    """Self-test the device's tuned backends, or with `reference` use none. Raises LoadError."""
    device = choose_device(device_name)
    if device.type == "cuda":
        gpu.check_torch_runs(device)
    platform = Platform(device, choose_dtype(dtype_name, device))
    if not reference:
        (_tune_cpu if device.type == "cpu" else _tune_cuda)(platform)
    return platform


def use_int8(platform: Platform) -> None:
    """Quantize every layer that is built from now on to int8, the head included."""
    checks = platform.checks
    if not platform.tuned("int8_linear", "int8_experts"):  # the reference kernels are too slow
        failure = checks["int8_linear"].failure or checks["int8_experts"].failure
        raise LoadError(
            f"--quantize int8 cannot be used, as a kernel failed its check: {failure}."
            if failure
            else "--quantize int8 needs --device cpu, on x86 with AVX2."
        )
    platform.substitute("linear", "int8_linear", "int8")
    platform.substitute("tied_linear", "int8_linear", "int8")
    platform.substitute("experts", "int8_experts", "int8")
    _use_int16_attention(platform)


def use_int4(platform: Platform, sizes: Sizes, *, rounds_inputs: bool) -> list[str]:
    """Self-test and use the backends for 4-bit weights. Returns the operations that have none."""
    layers = ("linear", "experts") if sizes.expert_widths else ("linear",)
    for layer in layers:
        if rounds_inputs:
            platform.try_deferred(f"w4a8_{layer}", sizes)
        if rounds_inputs and platform.tuned(f"w4a8_{layer}"):
            platform.substitute(f"int4_{layer}", f"w4a8_{layer}", "int8 inputs")
        else:
            platform.try_deferred(f"int4_{layer}", sizes)
    untuned = [f"int4_{layer}" for layer in layers if not platform.tuned(f"int4_{layer}")]
    if untuned and platform.kernels.graph_safe:  # their reference kernels use the host
        platform.substitute("experts", "experts", "no graphs", graph_safe=False)
    return untuned


def quantize_to_int4(platform: Platform) -> None:
    """After `use_int4`, quantize every layer that is built from now on, but for the head."""
    platform.try_deferred("int4_round")
    kernels = platform.kernels

    def rounded(weight: Tensor | StoredWeight) -> int4.Int4Tensor:
        parts = [weight] if isinstance(weight, Tensor) else weight.parts
        return int4.quantize(parts, platform.device, kernels.int4_round)

    def linear(weight: Tensor | StoredWeight, bias: Tensor | None) -> Linear:
        return kernels.int4_linear(rounded(weight), bias)

    def experts(gate_up: StoredWeight, down: StoredWeight, activation: Activation) -> Experts:
        first, second = (rounded(stack).stacked(stack.shape[0]) for stack in (gate_up, down))
        return kernels.int4_experts(first, second, activation)

    traits = {"packs_weights": True, "quantizes": True}
    platform.substitute("linear", "int4_linear", "int4", run=linear, **traits)
    if platform.tuned("int4_experts"):
        platform.substitute("experts", "int4_experts", "int4", run=experts, **traits)
    if platform.tuned("int8_linear"):
        platform.substitute("tied_linear", "int8_linear", "int8")
    _use_int16_attention(platform)


def autotune(platform: Platform, block_size: int, seconds: float) -> bool:
    """Measure the built layers' choices, and return whether they have any. Raises LoadError."""
    device, tuner = platform.device, platform.tuner
    has_choices = bool(tuner.pending) and platform.dtype == torch.bfloat16
    if seconds and has_choices:
        from denoised.worker.kernels.cuda import timing

        workload = Workload(device, platform.dtype, block_size)
        tuner.run(workload, timing.GraphTimer(device), TimingCache(timing.setup(device)), seconds)
    tuner.pending.clear()  # which would keep the layers alive
    return has_choices


def _tune_cpu(platform: Platform) -> None:
    candidates = backends.list_backends()
    if platform.dtype == torch.bfloat16 and _prefers_onednn(candidates):
        candidates = candidates | backends.onednn_backends()
    _try_all(platform, candidates)
    if platform.dtype == torch.bfloat16:
        _use_int16_attention(platform)


def _prefers_onednn(candidates: dict[str, KernelBackend]) -> bool:
    """Whether oneDNN multiplies bfloat16 with instructions that our matmuls do not use."""
    native = any(backend.native_bfloat16 for backend in candidates.values())
    faster = backends.has_amx() or (backends.has_bfloat16() and not native)
    return faster and backends.has_onednn(torch.bfloat16)


def _tune_cuda(platform: Platform) -> None:
    gpu.check_triton_runs(platform.device)
    from denoised.worker.kernels import cuda  # only now, since it imports Triton

    capability = torch.cuda.get_device_capability(platform.device)
    # FP8 matmuls came with Ada and Hopper, and PyTorch's give bfloat16.
    fp8 = platform.dtype == torch.bfloat16 and capability >= (8, 9)
    _try_all(platform, cuda.list_backends(fp8, platform.tuner))
    platform.row_fp8_fault = gpu.row_fp8_fault(capability, torch.__version__)


def _try_all(platform: Platform, candidates: dict[str, KernelBackend]) -> None:
    for operation, backend in candidates.items():
        if operation in INT4_OPERATIONS:
            platform.deferred[operation] = backend
        elif platform.dtype in backend.dtypes:
            platform.try_backend(operation, backend)


def _use_int16_attention(platform: Platform) -> None:
    """int16 is more precise than bfloat16 or int8, and twice as fast as float32."""
    if platform.tuned("int16_attend"):
        platform.substitute("attend", "int16_attend", "int16")
