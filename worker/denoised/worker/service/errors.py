"""Why a worker has to stop."""


class WorkerFailure(Exception):
    """The worker cannot go on. The message is for the operator."""


class EngineFailure(WorkerFailure):
    """The engine died or hangs. One of its jobs may be the cause, so each loses an attempt."""


class ModelConflict(WorkerFailure):
    """The queue's live workers serve another model."""
