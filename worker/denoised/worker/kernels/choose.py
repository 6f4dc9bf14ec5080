"""Picking the device, the number type and the kernels."""

from importlib.util import find_spec
from typing import Any

import torch

from denoised.worker.errors import LoadError
from denoised.worker.kernels import cpu
from denoised.worker.kernels.backend import Backend
from denoised.worker.log import logger


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    kind, _, index = name.partition(":")
    if kind != "cuda" or not (name == "cuda" or index.isdecimal()):
        raise LoadError(f"The device {name!r} is not one of auto, cpu, cuda and cuda:N.")
    if int(index or 0) >= (count := torch.cuda.device_count()):
        raise LoadError(f"The device {name} is not there: torch sees {count} CUDA devices.")
    return torch.device("cuda", int(index or 0))


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return torch.float32 if name == "float32" else torch.bfloat16
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        native = cpu.has_bfloat16()
    return torch.bfloat16 if native else torch.float32


def choose_backend(device_name: str, dtype_name: str) -> Backend:
    device = choose_device(device_name)
    dtype = choose_dtype(dtype_name, device)
    if device.type == "cpu":
        backend = _checked(_cpu_forms(dtype), device, dtype)
        if dtype == torch.bfloat16:
            _use_int16_attention(backend)
        return backend
    torch.cuda.set_device(device)
    if torch.cuda.get_device_capability(device) < (8, 0) or not find_spec("triton"):
        logger().warning(
            "using plain kernels: the tuned ones need Triton and compute capability 8.0"
        )
        return _checked({}, device, dtype)
    from denoised.worker.kernels import cuda

    # FP8 matmuls came with Ada and Hopper, and PyTorch's give bfloat16.
    fp8 = dtype == torch.bfloat16 and torch.cuda.get_device_capability(device) >= (8, 9)
    return _checked(cuda.forms(fp8), device, dtype)


def use_int8(backend: Backend) -> None:
    """Make every layer that is built from here on an int8 one, the head included."""
    checks = backend.checks
    if not backend.tuned("int8_linear", "int8_experts"):  # the plain forms are no way to serve
        failure = checks["int8_linear"].failure or checks["int8_experts"].failure
        raise LoadError(
            f"--quantize int8 cannot be used, as a kernel failed its check: {failure}."
            if failure
            else "--quantize int8 needs --device cpu, on x86 with AVX2."
        )
    for operation in ("linear", "tied_linear", "experts"):
        backend.substitute(operation, f"int8_{operation.removeprefix('tied_')}")
    _use_int16_attention(backend)


def _use_int16_attention(backend: Backend) -> None:
    """It is finer than bfloat16 or int8, and twice as fast as float32."""
    if backend.tuned("int16_attend"):
        backend.substitute("attend", "int16_attend")


def _cpu_forms(dtype: torch.dtype) -> dict[str, tuple[str, Any]]:
    forms, onednn = cpu.forms(), cpu.onednn_forms()
    if not cpu.has_onednn(dtype):
        return {
            operation: (name, form)
            for operation, (name, form) in forms.items()
            if not (operation in onednn and name.startswith("onednn"))
        }
    # oneDNN is faster where it has instructions that our matmuls do not use.
    ahead = cpu.has_amx() or (cpu.has_bfloat16() and not forms["linear"][0].endswith("bf16"))
    return forms | onednn if dtype == torch.bfloat16 and ahead else forms


def _checked(
    forms: dict[str, tuple[str, Any]], device: torch.device, dtype: torch.dtype
) -> Backend:
    backend = Backend(device, dtype)
    for operation, (form, tuned) in forms.items():
        backend.adopt(operation, form, tuned)
    return backend
