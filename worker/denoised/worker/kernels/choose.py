"""Picking the device, the number type and the kernels, each checked against its plain form."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from denoised.worker.errors import LoadError
from denoised.worker.kernels import cpu
from denoised.worker.kernels.backend import Backend, Check
from denoised.worker.kernels.fp8 import FP8
from denoised.worker.kernels.probes import measure_error
from denoised.worker.kernels.set import Kernels
from denoised.worker.log import logger

# Relative errors. A wrong kernel is off by about 1, and TF32 by 3e-4.
_TOLERANCE = {torch.float32: 5e-5, torch.bfloat16: 2e-2, FP8: 5e-2}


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
        return checked(cpu.forms(), device, dtype)
    torch.cuda.set_device(device)
    if torch.cuda.get_device_capability(device) < (8, 0) or not find_spec("triton"):
        logger().warning(
            "using plain kernels: the tuned ones need Triton and compute capability 8.0"
        )
        return checked({}, device, dtype)
    from denoised.worker.kernels import cuda

    # FP8 matmuls came with Ada and Hopper, and PyTorch's give bfloat16.
    fp8 = dtype == torch.bfloat16 and torch.cuda.get_device_capability(device) >= (8, 9)
    return checked(cuda.forms(fp8), device, dtype)


def checked(forms: dict[str, tuple[str, Any]], device: torch.device, dtype: torch.dtype) -> Backend:
    """The tuned forms that agree with the plain ones on a small input; plain for the rest."""
    kernels, checks = Kernels(), []
    for operation in (field.name for field in fields(Kernels)):
        check = Check(operation, "plain")
        if operation in forms:
            form, tuned = forms[operation]
            measure = partial(measure_error, operation, tuned, device, dtype)
            check = compare(operation, form, measure, FP8 if "fp8" in operation else dtype)
            kernels = kernels if check.failure else replace(kernels, **{operation: tuned})
        checks.append(check)
    return Backend(device, dtype, kernels, checks)


def compare(operation: str, form: str, measure: Callable[[], float], dtype: torch.dtype) -> Check:
    error = None
    try:
        if (error := measure()) <= _TOLERANCE[dtype]:  # which NaN is not
            return Check(operation, form, error)
        failure = f"{form} is off by {error:.2g}"
    except Exception as fault:  # whatever is wrong with it, the plain form still serves
        failure = f"{form} raised {fault!r:.300}"
    logger().warning("falling back to the plain form", operation=operation, reason=failure)
    return Check(operation, "plain", error, failure)
