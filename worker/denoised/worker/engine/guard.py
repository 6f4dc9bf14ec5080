"""Confines an exception from a job's strategy, guide or plugin to that job."""

from denoised.runtime.logs import logger
from denoised.worker.engine.sequence import Sequence
from denoised.worker.errors import JobError


class Guard:
    """Every call into a job's own code runs under `with guard(seq)`.

    That code holds only its own job's state, so the engine can go on without the job. The job is
    put in `failed`, and the step loop removes it.
    """

    def __init__(self) -> None:
        self.failed: dict[Sequence, JobError] = {}

    def __call__(self, seq: Sequence) -> "_Guarded":
        return _Guarded(self.failed, seq)


class _Guarded:  # a class, as `contextmanager` would cost several times as much at every step
    __slots__ = ("_failed", "_seq")

    def __init__(self, failed: dict[Sequence, JobError], seq: Sequence) -> None:
        self._failed, self._seq = failed, seq

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self._failed.setdefault(self._seq, job_error(error))
        return True


def job_error(error: Exception) -> JobError:
    """The error for a job's caller. Any other exception is logged, as its text may be private."""
    if isinstance(error, JobError):
        return error
    logger().error("job hit a bug", exc_info=error)
    return JobError("internal", f"The job's strategy raised {type(error).__name__}.")
