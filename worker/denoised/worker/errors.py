"""A worker's errors: those that stop the worker, and those that fail one job."""

from denoised.protocol.events import Error, ErrorCode, Usage


class LoadError(Exception):
    """The model cannot be served as asked. The message is for the operator."""


class WorkerFailure(Exception):
    """The worker cannot go on. The message is for the operator."""


class EngineFailure(WorkerFailure):
    """The engine died or hangs. One of its jobs may be the cause, so each loses an attempt."""


class ModelConflict(WorkerFailure):
    """The queue's live workers serve another model."""


class JobError(Exception):
    """One job is refused or has failed. It becomes that job's `error` event."""

    def __init__(
        self,
        code: ErrorCode,
        message: str,
        param: str | None = None,
        prompt_tokens: int | None = None,
    ) -> None:
        super().__init__(message)
        self.code: ErrorCode = code
        self.message = message
        self.param = param
        self.prompt_tokens = prompt_tokens


class OrderError(Exception):
    """An unmask order has failed in a pass. The jobs that do not use it can run the pass again."""

    def __init__(self, order: str) -> None:
        super().__init__(order)
        self.order = order


def error_event(rid: str, error: JobError) -> Error:
    usage = None if error.prompt_tokens is None else Usage(prompt_tokens=error.prompt_tokens)
    return Error(rid=rid, message=error.message, code=error.code, param=error.param, usage=usage)


def first_line(error: BaseException) -> str:
    """The first line of a library's error, to quote as the cause in a message of ours."""
    return (str(error).strip() or repr(error)).splitlines()[0]
