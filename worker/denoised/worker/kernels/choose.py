"""Picking the device, the number type and the kernels, each checked against its plain form."""

from dataclasses import dataclass, fields, replace
from typing import Any

import structlog
import torch

from denoised.worker.errors import LoadError
from denoised.worker.kernels import cpu
from denoised.worker.kernels.probes import measure_error
from denoised.worker.kernels.set import Kernels

log = structlog.get_logger()

# Relative errors. A wrong kernel is off by about 1, and TF32 by 3e-4.
_TOLERANCE = {torch.float32: 5e-5, torch.bfloat16: 2e-2}


@dataclass(frozen=True)
class Check:
    operation: str
    form: str
    error: float | None = None  # relative to the plain form
    failure: str | None = None  # why the plain form is used instead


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


def choose_kernels(device: torch.device, dtype: torch.dtype) -> tuple[Kernels, list[Check]]:
    return checked(cpu.forms() if device.type == "cpu" else {}, device, dtype)


def checked(
    forms: dict[str, tuple[str, Any]], device: torch.device, dtype: torch.dtype
) -> tuple[Kernels, list[Check]]:
    """The tuned forms that agree with the plain ones on a small input; plain for the rest."""
    kernels, checks = Kernels(), []
    for operation in (field.name for field in fields(Kernels)):
        if operation not in forms:
            checks.append(Check(operation, "plain"))
            continue
        form, tuned = forms[operation]
        error = failure = None
        try:
            error = measure_error(operation, tuned, device, dtype)
            if not error <= _TOLERANCE[dtype]:  # NaN fails too
                failure = f"{form} is off by {error:.2g}"
        except Exception as fault:  # whatever is wrong with it, the plain form still serves
            failure = f"{form} raised {fault!r:.300}"
        if failure:
            log.warning("falling back to a plain kernel", operation=operation, reason=failure)
        else:
            kernels = replace(kernels, **{operation: tuned})
        checks.append(Check(operation, "plain" if failure else form, error, failure))
    return kernels, checks
