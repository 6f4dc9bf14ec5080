"""Check that a job's events fit together. They do unless the server has lost some."""

from denoised.client._errors import JobLost
from denoised.protocol.events import Delta, Reply, ServingEvent


class Tally:
    def __init__(self, rid: str, *, from_start: bool) -> None:
        self._rid = rid
        self._from_start = from_start
        self._offset = 0 if from_start else None
        self._tokens: list[int] = []
        self._texts: list[str] = []

    def add(self, event: ServingEvent) -> None:
        if isinstance(event, Delta):
            self._add_delta(event)
        elif isinstance(event, Reply) and (self._tokens or any(self._texts)):
            self._check_reply(event)

    def _add_delta(self, delta: Delta) -> None:
        if self._offset is None:
            self._offset = delta.token_offset
        expected = self._offset + len(self._tokens)
        if delta.token_offset != expected:
            raise self._lost(f"a delta starts at token {delta.token_offset}, not {expected}")
        self._tokens += delta.token_ids
        self._texts.append(delta.text)

    def _check_reply(self, reply: Reply) -> None:
        text = "".join(self._texts)
        same_text = reply.text == text if self._from_start else reply.text.endswith(text)
        if reply.token_ids[self._offset :] != self._tokens or not same_text:
            raise self._lost("its deltas do not add up to its reply")

    def _lost(self, symptom: str) -> JobLost:
        return JobLost(
            f"The server has lost events of job {self._rid}, probably in a failover: {symptom}."
        )
