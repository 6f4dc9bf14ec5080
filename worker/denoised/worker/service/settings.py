"""Everything that an operator can set on a worker."""

import json
import re
from typing import Annotated, Any, Self

from pydantic import Field, PositiveInt, field_validator, model_validator
from pydantic_settings import NoDecode

from denoised.protocol.limits import DEPTH_CEILING, MAX_COMMAND_BYTES, MAX_DEPTH, MAX_WAITING
from denoised.runtime.logs import LogFormat, LogLevel
from denoised.store.settings import QueueSettings
from denoised.worker.config.options import EngineOptions

_TEN_YEARS_S = 315_360_000
_Seconds = Annotated[float, Field(gt=0, le=_TEN_YEARS_S)]
_Limit = Annotated[PositiveInt, Field(le=2**40)]


class WorkerSettings(QueueSettings, EngineOptions):
    model_config = QueueSettings.model_config

    lora: Annotated[list[str], NoDecode] = Field(
        default=[], description=EngineOptions.model_fields["lora"].description
    )
    name: str | None = Field(
        default=None,
        description="The worker's name in replies and status. By default host and process id.",
    )
    burst: bool = Field(default=False, description="Exit when no job is waiting or running.")
    lease_s: _Seconds = Field(
        default=15.0, ge=0.1, description="A worker that is silent this long loses its jobs."
    )
    drain_s: float = Field(
        default=25.0,
        ge=0,
        le=_TEN_YEARS_S,
        description="How long the worker may take to finish its jobs after SIGTERM.",
    )
    watchdog_s: _Seconds = Field(default=300.0, description="Exit if one step takes this long.")
    max_attempts: _Limit = Field(
        default=3, description="A job that has lost this many workers ends with an error."
    )
    max_wait_s: _Seconds | None = Field(
        default=None, description="A job that has not started after this long expires."
    )
    max_waiting: _Limit = Field(default=MAX_WAITING, description="The most jobs that may wait.")
    max_waiting_per_user: _Limit | None = Field(
        default=None, description="The most jobs that one user may have waiting."
    )
    max_command_bytes: _Limit = Field(
        default=MAX_COMMAND_BYTES, description="The size of the largest command that is accepted."
    )
    max_depth: int = Field(
        default=MAX_DEPTH,
        ge=4,
        le=DEPTH_CEILING,
        description="How deeply a command may nest maps and lists.",
    )
    reply_ttl_s: _Seconds = Field(
        default=86_400.0, description="How long a job's events are kept after its ending."
    )
    dead_letter_ttl_s: _Seconds = Field(
        default=604_800.0, description="How long a dead letter is kept."
    )
    usage_ttl_s: _Seconds = Field(
        default=34_560_000.0, description="How long a day's usage totals are kept after that day."
    )
    max_snapshots: _Limit = Field(default=128, description="How many snapshots a job keeps.")
    snapshot_ttl_s: _Seconds = Field(
        default=60.0, description="How long a job's snapshots are kept after its ending."
    )
    log_level: LogLevel = Field(default="info", description="The lowest level to log.")
    log_format: LogFormat = Field(
        default="auto", description="auto is console on a terminal, and JSON otherwise."
    )
    gpus: str | None = Field(
        default=None,
        description="Supervise one worker on each of these GPUs: all, or a list such as 0,1.",
    )
    workers: int | None = Field(
        default=None, ge=1, le=256, description="Supervise this many workers on the CPU."
    )
    metrics_port: int | None = Field(
        default=None,
        ge=0,
        le=65_535,
        description="Serve /metrics, /livez and /readyz on this port. 0 picks a free one.",
    )
    metrics_host: str = Field(
        default="127.0.0.1", min_length=1, description="The address for --metrics-port."
    )

    @field_validator("name")
    @classmethod
    def _printable_name(cls, name: str | None) -> str | None:
        if name is not None and not (1 <= len(name) <= 200 and name.isprintable()):
            raise ValueError("should be 1 to 200 printable characters")
        return name

    @field_validator("model")
    @classmethod
    def _model_not_empty(cls, model: str) -> str:
        if not model.strip():  # as from an unset shell variable; it would mean this folder
            raise ValueError("should not be empty")
        return model

    @field_validator("eos_token_id", mode="before")
    @classmethod
    def _one_or_many(cls, ids: object) -> object:
        return [ids] if isinstance(ids, int) else ids

    @field_validator("lora", mode="before")
    @classmethod
    def _commas_or_json(cls, entries: object) -> object:
        if not isinstance(entries, str):
            return entries
        if entries.lstrip().startswith("["):
            return json.loads(entries)
        return [entry.strip() for entry in entries.split(",")]

    @field_validator("gpus")
    @classmethod
    def _all_or_numbers(cls, gpus: str | None) -> str | None:
        if gpus is None or gpus == "all":
            return gpus
        parts = [part.strip() for part in gpus.split(",")]
        if not all(re.fullmatch("[0-9]{1,4}", part) for part in parts):
            raise ValueError("should be all, or numbers such as 0,1")
        if len(set(map(int, parts))) < len(parts):
            raise ValueError("should name each GPU once")
        return gpus

    @model_validator(mode="after")
    def _gpus_or_workers(self) -> Self:
        if self.gpus and self.workers:
            raise ValueError("Give --gpus or --workers, not both")
        if self.gpus and self.device not in ("auto", "cuda"):
            raise ValueError("--gpus chooses each worker's device, so leave out --device")
        if self.workers and self.device not in ("auto", "cpu"):
            raise ValueError("--workers runs on the CPU, so leave out --device, or give --gpus")
        return self

    @property
    def is_supervisor(self) -> bool:
        return bool(self.gpus or self.workers)

    def for_one_worker(self, **changes: Any) -> "WorkerSettings":
        """A copy for a supervised worker. It drops a subclass's fields, and reads no variable."""
        fields = WorkerSettings.model_fields.items()
        values = {name: getattr(self, name) for name, info in fields if not info.exclude}
        changes |= {"gpus": None, "workers": None, "metrics_port": None}
        given = (self.model_fields_set & values.keys()) | changes.keys()
        return WorkerSettings.model_construct(given, **values | changes)

    def engine_options(self) -> EngineOptions:
        given = self.model_dump(include=set(EngineOptions.model_fields), exclude_unset=True)
        return EngineOptions(**given)

    @property
    def beat_s(self) -> float:
        """The pause between lease renewals, and between tries to reach Redis."""
        return min(1.0, self.lease_s / 5)
