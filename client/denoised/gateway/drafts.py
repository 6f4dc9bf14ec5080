"""The events that a Diffulex stream shows."""

from denoised.client import Delta, Snapshot
from denoised.gateway.group import Output


class DiffulexView:
    """It leaves out the opening delta and, in a stream of drafts, all deltas.

    Such a job has deltas all the same, because a worker that takes over goes on after those alone.
    """

    def __init__(self, *, drafts: bool) -> None:
        self._drafts = drafts
        self._final = 0
        self._held: list[Output] = []

    def shown(self, event: Output) -> list[Output]:
        held, self._held = self._held, []
        if isinstance(event, Delta):
            self._final += len(event.token_ids)
            if self._drafts:
                return [draft.model_copy(update={"finished": event.finished}) for draft in held]
            return [event] if event.token_ids or event.text else []
        if isinstance(event, Snapshot) and (event.final_count or 0) > self._final:
            self._held = [event]  # its delta is in the same write, and says if it was the last
            return held
        return [*held, event]
