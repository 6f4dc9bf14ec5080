"""The worker, and `Engine`, which runs the same jobs in this process with no server.

Start at `service/worker.py` for the queue side, and at `EngineCore.step` for the step loop. Imports
point down this list: service, text, engine, strategies, grammar, sampling, models, kernels. All of
them share `config`, `messages.py` and `errors.py`. The worker never imports the client.
"""

from typing import TYPE_CHECKING

from denoised.worker.errors import JobError, LoadError

if TYPE_CHECKING:
    from denoised.worker.local import Engine, Step

__all__ = ["Engine", "JobError", "LoadError", "Step"]


def __getattr__(name: str) -> object:
    # On first use: the queue side and the command line import this package, and want no torch.
    if name in ("Engine", "Step"):
        from denoised.worker import local

        return getattr(local, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
