"""Where and how a model computes."""

from dataclasses import dataclass

import torch

from denoised.worker.kernels.set import Kernels


@dataclass(frozen=True)
class Check:
    operation: str
    form: str
    error: float | None = None  # relative to the plain form
    failure: str | None = None  # why the plain form is used instead


@dataclass(frozen=True)
class Backend:
    device: torch.device
    dtype: torch.dtype
    kernels: Kernels
    checks: list[Check]

    def tuned(self, *operations: str) -> bool:
        return all(check.form != "plain" for check in self.checks if check.operation in operations)
