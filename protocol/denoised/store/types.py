"""The arguments and results of `QueueStore`'s methods.

Arguments are TypedDicts, which go to Lua as they are. Those typed as `str` although they hold a
number are stored unchanged, because Redis is slow to turn a Lua number into text.
"""

from typing import Any, Literal, NamedTuple, NotRequired, Required, TypedDict

from denoised.protocol.codec import Encoding
from denoised.protocol.commands import Lane

# Streams

START = "0-0"  # the cursor before a stream's first entry


class Entry(NamedTuple):
    """One entry of a Redis stream."""

    id: str
    fields: dict[bytes, bytes]


class EntryPage(NamedTuple):
    entries: list[Entry]
    cursor: str  # pass it as `after` to go on
    has_more: bool


class PageRequest(TypedDict):
    key: str
    start: str  # as XRANGE takes it: "-", an id, or "(" and an id to start after that


def id_order(entry_id: str) -> tuple[int, int]:
    """An entry id as (milliseconds, sequence number), which sorts as the stream does."""
    time_ms, _, sequence = entry_id.partition("-")
    return int(time_ms), int(sequence or 0)


def parse_entries(reply: list[Any]) -> list[Entry]:
    return [Entry(entry_id.decode(), parse_map(fields or [])) for entry_id, fields in reply]


def parse_text(value: bytes | None) -> str | None:
    return None if value is None else value.decode()


def parse_map(flat: list[Any]) -> dict[bytes, Any]:
    return dict(zip(flat[::2], flat[1::2], strict=True))


# Producers


class SubmitItem(TypedDict):
    rid: str
    data: bytes  # the encoded command
    digest: str | None  # None if the rid was drawn at random
    call: str  # random, and the same in every retry of one submit
    tenant: str | None
    lane: Lane
    tokens: int  # an estimate, for the tenant's `tokens_per_minute`
    room: int  # how many more jobs the tenant's `max_waiting` must allow
    admitted: bool  # its tokens are counted, but it is not refused for them


TenantLimit = Literal["max_waiting", "tokens_per_minute"]


class SubmitResult(NamedTuple):
    # "compare" means that the rid is taken by a job with no digest. See `stored_command`.
    outcome: (
        Literal["added", "known", "conflict", "compare", "memory", "too_large", "overloaded"]
        | TenantLimit
    )
    unread: int = 0  # added, known: commands not yet taken in, any of which may have this rid
    limit: int = 0  # too_large, overloaded, a TenantLimit: the limit that was reached
    stored_command: bytes = b""  # compare: the other job's command, if it is still there
    retry_after_ms: int = 0  # a TenantLimit


class ForgetItem(TypedDict):
    rid: str
    when_ended: bool  # erase a job that is still open as it ends
    keep_letters: bool  # leave its dead letters


JobState = Literal["queued", "running", "finished", "failed", "aborted", "unknown"]
OpenState = Literal["queued", "running"]
Awaited = Literal[
    "intake", "turn", "max_running", "paused", "suitable_worker", "takeover", "ending"
]


class JobRecord(NamedTuple):
    state: JobState
    ahead: int  # waiting jobs before it
    final_tokens: int
    attempt: int
    worker: str | None
    ending_id: str | None  # the entry id of its last event, once it has ended
    unread: int  # the queue's commands that no worker has taken in
    digest: str | None  # None if it is unknown, or if the command was malformed
    tenant: str | None
    lane: Lane | None  # None if it was refused
    waits_for: Awaited | None
    progress_ms: int | None  # since its last event


class ListedJob(NamedTuple):
    entry_id: str  # of its command
    rid: str
    state: OpenState
    user: str | None
    attempt: int
    worker: str | None
    tenant: str


class JobPage(NamedTuple):
    jobs: list[ListedJob]
    cursor: bytes | None  # None after the last page
    now_ms: int  # on Redis's clock
    lanes: list[str]  # all of the queue's, in the order in which they are served


class Letter(NamedTuple):
    """A dead letter."""

    id: str
    rid: str  # empty if the command had no readable one
    reason: str
    data: bytes


class LetterPage(NamedTuple):
    letters: list[Letter]
    cursor: str
    has_more: bool


class UnreadCount(NamedTuple):
    """How far `status` has got in telling jobs from other commands among the unread ones."""

    last_id: bytes
    seen: int
    not_jobs: int
    first_job_id: bytes


class QueueState(NamedTuple):
    waiting: int
    held_back: int  # by a tenant's `max_running`, and not counted in `waiting`
    running: int
    dead: int
    oldest_wait_ms: int
    model: bytes | None  # a ModelInfo as JSON
    workers: list[bytes]  # a WorkerInfo as JSON for each live worker
    unread_count: UnreadCount
    is_exact: bool  # whether `unread_count` has reached the end of the stream
    append_only: bool | None  # None if Redis does not say
    near_eviction: bool  # new jobs are refused
    waits_for_memory: bool  # the next job cannot start until others end


class UsagePage(NamedTuple):
    day: int  # since 1970
    cursor: bytes | None  # None after the day's last page
    rows: dict[tuple[str, str], list[int]]  # by tenant and model; see `lua/usage.lua`


Removal = Literal["removed", "unknown", "workers", "jobs"]


class SettingsCopy(TypedDict):
    tenant: str
    version: int
    settings: str  # JSON, with that version


ResponseAction = Literal["save", "read", "cancel", "check", "erase"]


class ResponseState(NamedTuple):
    record: bytes | None  # only for the action "read"
    cancelled: bool


# Workers

# What Redis says of a job that a worker holds: go on, abort it, or it is no longer this worker's.
LeaseState = Literal["ok", "abort", "lost"]


class Presence(TypedDict):
    """What a worker says about itself as it joins, and with every heartbeat."""

    worker: str
    lease_ms: int
    info: str  # a WorkerInfo as JSON
    profile: str  # workers with the same profile can serve the same jobs
    weights: str  # JSON: the fingerprint with each adapter, and under "" with none


class ServedModel(TypedDict):
    name: str
    card: str  # a ModelInfo as JSON
    tokenizer: str  # its files as JSON
    tokenizer_hash: str


class QueueLimits(TypedDict):
    """The settings of the worker that joined last, which producers' scripts apply too."""

    max_command_bytes: int
    max_waiting: int
    reply_ttl_ms: int
    dead_letter_ttl_ms: int


class Lease(TypedDict):
    rid: str
    claim: str


class HeartbeatResult(NamedTuple):
    is_member: bool  # if not, the worker must join again
    taken_back: int  # jobs whose leases had run out
    states: list[LeaseState]  # one for each lease


Indexing = Literal["done", "more", "blocked"]


class IntakeItem(TypedDict, total=False):
    """What to do with one entry of the command stream."""

    entry: Required[str]
    action: Required[Literal["generate", "abort", "shutdown", "refuse", "ignore"]]
    rid: str | None
    # generate and refuse
    encoding: Encoding
    user: str | None
    notify: str | None
    traceparent: str | None
    tenant: str | None
    # generate
    digest: str
    created: str | None
    lane: Lane
    estimate: str
    event_bytes: str
    expires_ms: int
    expiry_message: str
    # refuse
    message: str
    param: str | None
    head: bytes  # the start of a large command, so that the script need not read it


class IntakeBatch(TypedDict):
    items: list[IntakeItem]
    early_aborts: list[IntakeItem]  # found further down the stream, where they stay
    max_waiting: int
    max_waiting_per_user: int | None


class ClaimRequest(TypedDict):
    worker: str  # its id
    name: str
    profile: str
    settings: str  # stored with each job that this worker is the first to start
    claim: str  # the token of the new leases
    repeated: bool  # an earlier try with this token may have been carried out
    intake: IntakeBatch | None  # commands to take in first
    lease_ms: int
    max_attempts: int
    load: int  # jobs that it holds
    room: int  # free slots
    max_new: int  # how many of those slots to fill now
    reserved: int  # bytes of Redis's memory that its jobs' events may take
    retried: int  # retried jobs that it holds
    max_retried: int  # the most that those jobs allow
    takes_endings: bool  # whether it takes jobs that only need their ending
    draining: bool
    greedy: bool  # leave no share for other workers
    burst: bool  # count `open_jobs`


class ClaimedJob(TypedDict, total=False):
    """Fields of a job's hash, which `lua/jobs.lua` describes. An unset field is left out."""

    rid: Required[str]
    entry: Required[str]
    encoding: Required[Encoding]
    created: str
    attempt: str
    losses: str  # workers that it has lost
    company: int  # the most retried jobs that may share its worker, itself included
    is_last_attempt: bool
    abort: str
    checkpoint: str
    tokens: str
    verdict: str  # set if it ends without running: aborted, or an error code
    message: str
    param: str
    traceparent: str
    settings: str
    event_bytes: str
    tenant: str
    estimate: str


class ClaimResult(NamedTuple):
    jobs: list[ClaimedJob]
    commands: list[bytes | None]  # one for each job. None if it is long: see `read_command`
    now_ms: int  # on Redis's clock
    took_shutdown: bool
    held_back: bool  # it left jobs for less loaded workers
    waiting: int
    open_jobs: int  # of the whole queue, if `burst` was set


class StagedEvent(TypedDict):
    """An event that waits in a stream of its own. See `lua/stage.lua`."""

    key: str
    id: str


class Write(TypedDict):
    """One job's new events, and the state that they lead to."""

    rid: str
    claim: str
    sequence: str  # counts the writes under this claim, from 1
    events: list[tuple[bytes, bool]]  # each encoded event, and whether it is a snapshot
    staged: NotRequired[StagedEvent]  # it comes before `events`
    final: str  # the number of final tokens after this write
    # While the job goes on
    tokens: NotRequired[str]  # the new final tokens, each followed by a space
    checkpoint: NotRequired[str]
    # When it ends
    status: NotRequired[str]
    reason: NotRequired[str]  # its finish reason, or its error's code
    usage: NotRequired[tuple[int, int, int]]  # prompt, completion and cached tokens
    letter: NotRequired[str]  # also make it a dead letter, with this reason


class Retention(TypedDict):
    reply_ttl_ms: int
    snapshot_ttl_ms: int
    max_snapshots: int
    usage_ttl_ms: int


class Needs(TypedDict):
    """What a worker must have to serve a job."""

    adapter: str  # empty for none
    fingerprint: str | None  # of the weights that wrote its published tokens
    context: int
