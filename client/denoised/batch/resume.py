"""Resumes a stopped batch: its saved progress, and checks that nothing has changed since."""

import csv
import fcntl
import io
import json
import os
import uuid
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError

from denoised.batch.options import BatchError
from denoised.batch.requests import DETAILS, RESULTS, PromptReader, passed_through
from denoised.batch.rows import JsonlWriter, Record, Row, Writer, with_floats
from denoised.batch.source import Source
from denoised.client import JobFailed, ModelInfo, QueueStatus, Reply, WorkerInfo

# Version 1 guessed some of what these say. Its rows are checked against the input instead.
_READING_FLAGS = ("--format", "--encoding", "--header-line", "--quotes")


def _new_run() -> str:
    return uuid.uuid4().hex[:16]


class Totals(BaseModel):
    rows: int = 0
    failed: int = 0
    tokens: int = 0
    passes: int = 0
    cut: int = 0  # rows whose output a limit has ended


class Checkpoint(BaseModel):
    """A batch's progress, as in `OUT.resume`. The names are stored, so they must not change."""

    version: Literal[1, 2] = 2  # 1 split some files into other rows
    run: str = Field(default_factory=_new_run)  # part of every job's id
    settings: dict[str, Any]  # what a resumed run must share, by the name that a user knows
    weights: dict[str, str] = {}  # the fingerprint that replies have had, by adapter
    setups: dict[str, dict[str, str]] = {}  # of the workers that may write rows, by hash
    totals: Totals = Totals()
    reach: int = 0  # rows before this may have jobs in Redis
    size: int = 0  # bytes of the output that are final
    checksum: int = 0  # their CRC-32
    unforgotten: list[str] = []  # jobs that are written, but may still be in Redis
    finished: bool = False  # if so, bytes past `size` are an edit, and not left by a kill

    def after(self, data: bytes, totals: Totals, rids: list[str], window: int) -> Self:
        """The checkpoint once `data` is written. Up to `window` more rows may then start."""
        changes = {
            "totals": totals,
            "size": self.size + len(data),
            "checksum": zlib.crc32(data, self.checksum),
            "unforgotten": rids,
            "reach": max(self.reach, totals.rows + window),
        }
        return self.model_copy(update=changes)


class ResumeState:
    """The locked output file, and the checkpoint beside it that says how much of it is final.

    Rows are appended before they are counted, so a kill leaves at worst a tail to truncate.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._state_path = path, path.with_name(f"{path.name}.resume")
        if path.exists() and not path.is_file():
            raise BatchError(f"{path} is not a file.")
        if not path.exists():  # deleting the output is how one starts again
            self._state_path.unlink(missing_ok=True)
        with ExitStack() as stack:
            self._file = stack.enter_context(path.open("a+b"))
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise BatchError(f"Another `denoised batch` is writing {path}.") from None
            self.earlier = self._read_state()
            stack.pop_all()

    def close(self) -> None:
        if not self._state_path.exists() and not self.path.stat().st_size:
            self.path.unlink()
        self._file.close()

    def start(self, settings: dict[str, Any], header: bytes, fingerprint: str) -> None:
        """Go on with the earlier run, or begin one. Refuses to mix two kinds of result."""
        earlier = self.earlier
        if earlier and earlier.version == 1:
            same = {k: v for k, v in earlier.settings.items() if k not in _READING_FLAGS}
            earlier.settings = same | {k: settings[k] for k in _READING_FLAGS if k in settings}
            earlier = earlier if earlier.totals.rows else None
        if earlier and earlier.settings == settings:
            self.state = earlier
            if not earlier.totals.rows:  # there is nothing yet to differ from
                earlier.setups.clear()
        elif earlier and earlier.totals.rows:
            names = earlier.settings | settings
            name = next(n for n in names if earlier.settings.get(n) != settings.get(n))
            raise BatchError(
                f"Cannot resume {self.path}: {name} was {earlier.settings.get(name, 'not given')} "
                f"and is now {settings.get(name, 'not given')}. Put it back, or delete {self.path} "
                "to start again."
            )
        else:
            self._save(Checkpoint(settings=settings, weights={"": fingerprint}))
        self._file.truncate(self.state.size)
        if not self.state.size:
            self.append(header, Totals(), [], 0)

    def append(self, data: bytes, totals: Totals, rids: list[str], window: int) -> None:
        """Write rows and commit them. `totals` include them."""
        self._file.write(data)
        self._file.flush()
        os.fsync(self._file.fileno())
        self._save(self.state.after(data, totals, rids, window))

    def upgrade(self, cut: int) -> None:
        """Move to version 2. Jobs get new ids, as those left in flight may be of other rows."""
        totals = self.state.totals.model_copy(update={"cut": cut})
        changes = {"version": 2, "run": _new_run(), "reach": totals.rows, "totals": totals}
        self._save(self.state.model_copy(update=changes))

    def finish(self) -> None:
        self._save(self.state.model_copy(update={"unforgotten": [], "finished": True}))

    def _save(self, state: Checkpoint) -> None:
        """Replace the checkpoint atomically. Only `ModelGuard` changes `self.state` otherwise."""
        draft = self._state_path.with_name(f"{self._state_path.name}.new")
        with draft.open("w", encoding="utf-8") as file:
            file.write(state.model_dump_json())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._state_path)
        self.state = state

    def _read_state(self) -> Checkpoint | None:
        if not self._state_path.exists():
            if self.path.stat().st_size:
                raise BatchError(f"{self.path} exists already. Delete it, or name another file.")
            return None
        try:
            state = Checkpoint.model_validate_json(self._state_path.read_bytes())
        except ValidationError:
            raise BatchError(f"{self._state_path} is damaged, or from a later version.") from None
        self._file.seek(0)
        left, checksum = state.size, 0
        while left and (chunk := self._file.read(min(left, 1 << 20))):
            left, checksum = left - len(chunk), zlib.crc32(chunk, checksum)
        if left or checksum != state.checksum or (state.finished and self._file.read(1)):
            raise BatchError(
                f"Cannot resume {self.path}: it has been edited. Delete it to start again."
            )
        return state


MODEL = "the model"  # its key in a checkpoint's settings


def describe_model(model: ModelInfo) -> str:
    return f"{model.name} ({model.fingerprint})"


@dataclass(frozen=True)
class ModelGuard:
    """Holds a batch to the weights and worker setups that its earlier rows ran on.

    It adds what it sees for the first time to the checkpoint, which the next commit saves.
    """

    state: Checkpoint
    allow_mixed: bool

    def check(self, status: QueueStatus, replies: Sequence[Reply] = ()) -> list[str]:
        """Raise for another model. Admit new setups, and return a warning for each not allowed."""
        if status.model:  # else Redis has lost its data
            self._check_model(status.model)
        # A reply's worker may have left since, and then only its hash is known.
        seen: dict[str | None, tuple[str | None, dict[str, str]]]
        seen = {reply.setup_hash: (reply.worker, {}) for reply in replies}
        for worker in status.workers:
            if worker.setup_hash in seen or not worker.draining:
                seen[worker.setup_hash] = worker.name, worker.setup
        remarks = [
            f"Worker {name} is set up otherwise than those that the run began with"
            f"{self._difference(setup)}."
            for key, (name, setup) in seen.items()
            if self.refuses(key)
        ]
        for key in filter(None, seen):
            self.state.setups.setdefault(key, {}).update(seen[key][1])
        return remarks

    def is_new(self, setup_hash: str | None) -> bool:
        """Whether this setup has not been seen. A worker that reports none passes."""
        return setup_hash is not None and setup_hash not in self.state.setups

    def refuses(self, setup_hash: str | None) -> bool:
        return self.is_new(setup_hash) and bool(self.state.setups) and not self.allow_mixed

    def other_weights(self, reply: Reply, adapter: str | None) -> str | None:
        """A message, if the reply came from other weights than earlier rows did."""
        found = reply.fingerprint or ""
        if found != (wanted := self.state.weights.setdefault(adapter or "", found)):
            return f"The model has changed: {reply.worker} has the weights {found}, not {wanted}."
        return None

    def is_gone(self, error: JobFailed, adapter: str | None) -> bool:
        """Whether the job failed because the model or adapter of earlier rows has gone."""
        lost_adapter = error.code == "adapter_not_found" and adapter in self.state.weights
        return lost_adapter or error.code == "model_not_found"

    def _check_model(self, model: ModelInfo) -> None:
        if (now := describe_model(model)) != (then := self.state.settings[MODEL]):
            raise BatchError(f"The model has changed: it was {then}, and is now {now}.")
        if gone := [name for name in self.state.weights if name and name not in model.adapters]:
            raise BatchError(f"The model has changed: it no longer has the adapter {gone[0]}.")

    def _difference(self, setup: dict[str, str]) -> str:
        """How the setup differs from the nearest known one."""
        changes = [
            [f"{k} was {old[k]} and is now {v}" for k, v in setup.items() if old.get(k, v) != v]
            for old in self.state.setups.values()
        ]
        nearest = min(filter(None, changes), key=len, default=None)
        return f": {'; '.join(nearest)}" if nearest else ""


# Checkpoints of version 1. That version split some files into other rows than we do, so going on
# from its count of rows could skip or repeat some.


def check_output(output: Path, writer: Writer, source: Source, prompts: PromptReader) -> int:
    """Refuse unless each written row is the row that is read today. Returns how many were cut."""

    def refusal(cause: str) -> BatchError:
        return BatchError(
            f"Cannot resume {output}, which an earlier version began: {cause} Its rows are left "
            "as they are. Name another output to start again."
        )

    rows, cut = source.rows(), 0
    with output.open(encoding="utf-8", newline="") as file:
        if file.read(len(header := writer.header.decode())) != header:
            raise refusal("it has other columns than the input has as it is now read.")
        file.seek(0)
        for number, record in enumerate(_records(file, writer), 1):
            row = next(rows, None)
            if row is None or not _is_same(row, record, writer, source.is_openai):
                raise refusal(
                    f"its row {number} is not the input's row {number} as it is now read."
                )
            if source.is_openai:
                choices = (record["response"] or {}).get("body", {}).get("choices", [])
                cut += any(choice["finish_reason"] == "length" for choice in choices)
            elif not record["error"]:
                if (request := prompts.request(row)).fault:
                    raise refusal(f"it answered line {row.line}, now refused. {request.fault}")
                cut += request.is_cut(record["finish_reason"])
    return cut


def admit_upgraded(state: Checkpoint, workers: list[WorkerInfo]) -> bool:
    """Admit workers whose setup differs only in `config`, and return whether there were any.

    The upgrade itself changes `config`, which now covers the model's own sampling defaults.
    """
    known = [setup | {"config": ""} for setup in state.setups.values()]
    upgraded = {
        worker.setup_hash: worker.setup
        for worker in workers
        if worker.setup_hash and worker.setup_hash not in state.setups
        if worker.setup | {"config": ""} in known
    }
    state.setups |= upgraded
    return bool(upgraded)


def _records(lines: Iterable[str], writer: Writer) -> Iterator[Record]:
    if isinstance(writer, JsonlWriter):
        return map(json.loads, lines)
    csv.field_size_limit(2**31 - 1)
    return csv.DictReader(lines, delimiter=writer.delimiter)


def _is_same(row: Row, record: Record, writer: Writer, is_openai: bool) -> bool:
    if is_openai:
        return bool(record["error"] or record["custom_id"] == row.fields.get("custom_id"))
    if str(record["line"]) != str(row.line):
        return False
    written = writer.header + writer.encode(with_floats(passed_through(row)))
    (expected,) = _records(io.StringIO(written.decode(), newline=""), writer)
    return bool(record["error"]) or _inputs(record) == _inputs(expected)


def _inputs(record: Record) -> dict[str, str]:
    """The input's columns, without leading spaces, which version 1 dropped."""
    names = record.keys() - {*RESULTS, *DETAILS}
    return {name: str(record[name]).lstrip(" ") for name in names}
