"""What one costly but legal job takes from a worker: its memory, and the time of another stream."""

import json
import random
import statistics
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgpack
import psutil
import redis

from denoised.client import Client
from denoised.protocol.codec import Encoding, pack
from denoised.protocol.limits import MAX_COMMAND_BYTES
from denoised.store.types import id_order
from tests.support import cores
from tests.support.bare import generate, key
from tests.support.server import RedisServer
from tests.support.tiny_models import CORPUS, VOCAB_SIZE, build_chat_model, byte_level_tokenizer
from tests.support.waiting import wait_for
from tests.support.workers import Fleet

Row = list[tuple[str, str, str, bool]]

_QUEUE = "costs"
_STEP_ROWS = 1024
_MB = 10**6
_LARGEST_MB = MAX_COMMAND_BYTES // _MB


@dataclass
class _Rig:
    client: Client
    server: redis.Redis
    worker: psutil.Process
    model: Path

    def memory(self) -> int:
        """Of the service, the engine and their children. A shared page counts once."""
        total = 0
        for process in [self.worker, *self.worker.children(recursive=True)]:
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
        return total

    @contextmanager
    def watching_memory(self) -> Iterator[list[int]]:
        """Gives a list that fills with how much the worker has grown."""
        before, growth, done = self.memory(), [0], threading.Event()

        def watch() -> None:
            while not done.wait(0.02):
                growth.append(self.memory() - before)

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            yield growth
        finally:
            done.set()
            watcher.join()
            growth.append(self.memory() - before)

    def send(self, rid: str, data: bytes) -> None:
        """As a producer that checks nothing, and wait for the job's ending."""
        self.server.xadd(key(_QUEUE, "commands"), {"data": data})
        wait_for(lambda: self.server.pttl(key(_QUEUE, f"reply:{rid}")) > 0)

    def ending(self, rid: str) -> dict[str, Any]:
        data = self.server.xrevrange(key(_QUEUE, f"reply:{rid}"), count=1)[0][1][b"data"]
        return json.loads(data) if data.startswith(b"{") else msgpack.unpackb(data)

    def run(self, prompt: Any, **params: Any) -> dict[str, Any]:
        rid, data = _command(prompt, "msgpack", **params)
        self.send(rid, data)
        return self.ending(rid)

    def longest_stall_ms(self, disturb: Callable[[], None]) -> int:
        """The longest time between two events of an ordinary stream, by the server's clock."""
        job = self.client.submit(
            "why", stream_mode="block_append", max_tokens=8000, ignore_eos=True
        )
        events = key(_QUEUE, f"reply:{job.id}")
        wait_for(lambda: self.server.xlen(events) > 20)
        first = self.server.xrevrange(events, count=1)[0][0]
        self.server.slowlog_reset()
        disturb()
        time.sleep(0.1)  # what the job leaves behind is freed after its ending
        assert self.server.pttl(events) < 0, "The ordinary stream ended too soon."
        times = [id_order(entry.decode())[0] for entry, _ in self.server.xrange(events, first)]
        job.abort()
        job.result(60)
        return max(later - earlier for earlier, later in pairwise(times))


@contextmanager
def _rig() -> Iterator[_Rig]:
    with tempfile.TemporaryDirectory() as folder, RedisServer() as server:
        model = build_chat_model(Path(folder) / "model")
        worker = Fleet(server.url, _QUEUE, Path(folder)).start(
            model, wait=False, max_step_tokens=_STEP_ROWS
        )
        try:
            worker.wait_until_ready()
            with Client(server.url, _QUEUE) as client, server.connect() as connection:
                yield _Rig(client, connection, psutil.Process(worker.process.pid), model)
        finally:
            worker.kill()


def _command(prompt: Any, encoding: Encoding, **params: Any) -> tuple[str, bytes]:
    rid = uuid.uuid4().hex
    command = generate(rid, prompt, **{"max_tokens": 4} | params)
    if isinstance(prompt, dict):
        command["input"] = {"type": "chat", "messages": [prompt]}
    return rid, pack(command, encoding)


def _outcome(ending: dict[str, Any]) -> str:
    return str(ending.get("code") or "served")


def costly_grammars() -> Row:
    """Each regex is new, so none is found in the cache."""
    row = []
    with _rig() as rig:
        rig.run("why", structured_outputs={"regex": "a+"})
        for pattern, letters in (
            ("({}{{1000}}){{1000}}", "abcdef"),
            ("({}{{1000}}){{200}}", "ghijklmn"),
        ):
            with rig.watching_memory() as growth:
                regexes = [{"regex": pattern.format(letter)} for letter in letters]
                outcomes = {_outcome(rig.run("why", structured_outputs=each)) for each in regexes}
            case = f"{len(letters)} regexes like {pattern.format('a')}"
            kept, peak = growth[-1] // _MB, max(growth) // _MB
            measured = f"{', '.join(sorted(outcomes))}; {kept} MB kept, {peak} MB at the peak"
            row.append(
                (case, measured, "under 300 MB kept, 600 MB at the peak", kept < 300 and peak < 600)
            )
    return row


def long_prompts() -> Row:
    text = " ".join(CORPUS) * (_LARGEST_MB * _MB // len(" ".join(CORPUS).encode()))
    last = byte_level_tokenizer().encode(text[-5000:]).ids[-10:]
    cases = {
        f"{_LARGEST_MB} MB of text, truncated to 10 tokens": (text, 10),
        "A chat as long, truncated to 10 tokens": ({"role": "user", "content": text}, 10),
        "As much of one letter, truncated to 10 tokens": ("a" * _LARGEST_MB * _MB, 10),
        "As much text, not truncated": (text, None),
    }
    row = []
    with _rig() as rig:
        wanted = rig.run(last, temperature=0)["token_ids"]
        for case, (prompt, keep) in cases.items():
            with rig.watching_memory() as growth:
                ending = rig.run(prompt, temperature=0, truncate_prompt_tokens=keep)
            is_right = prompt is not text or keep is None or ending.get("token_ids") == wanted
            measured = f"{_outcome(ending)}; {max(growth) // _MB} MB more"
            row.append((case, measured, "under 200 MB more", is_right and max(growth) < 200 * _MB))
    return row


def stalls() -> Row:
    ids, biases = [5] * 7_000_000, dict.fromkeys(map(str, range(295_000)), 1)
    scored = _random_ids(4000)
    cases = {
        "7 million token ids": (_command(ids, "msgpack"), "invalid_request"),
        "4 million token ids in JSON": (_command(ids[:4_000_000], "json"), "invalid_request"),
        "logit_bias with 295,000 keys": (
            _command("why", "msgpack", logit_bias=biases),
            "invalid_request",
        ),
        "4,000 tokens with prompt_logprobs=20": (
            _command(scored, "msgpack", prompt_logprobs=20),
            "served",
        ),
        "A reply of 1,000 tokens with logprobs=20": (
            _command("why", "msgpack", logprobs=20, max_tokens=1000, ignore_eos=True),
            "served",
        ),
    }
    return _stalls(cases)


def largest_commands() -> Row:
    """The tiny model refuses an image once it has been claimed and fetched."""
    size, cases = _LARGEST_MB * _MB, {}
    for name, photo_size in (("A photo of 5 MB", 5 * _MB), (f"A photo of {_LARGEST_MB} MB", size)):
        part = {"type": "image_url", "image_url": {"url": random.Random(0).randbytes(photo_size)}}
        cases[name] = _command({"role": "user", "content": [part]}, "msgpack"), "unsupported"
    text = _command("why " * (size // 4), "msgpack", truncate_prompt_tokens=10)
    return _stalls(cases | {"As much text, truncated to 10 tokens": (text, "served")})


def _stalls(cases: dict[str, tuple[tuple[str, bytes], str]]) -> Row:
    row = []
    with _rig() as rig:
        goal_ms = 2 * _full_step_ms(rig.model)
        rig.run(_random_ids(2000), prompt_logprobs=1)  # the first large pass sets memory aside
        for case, ((rid, data), expected) in cases.items():
            stall_ms = rig.longest_stall_ms(partial(rig.send, rid, data))
            slow = [call["duration"] // 1000 for call in rig.server.slowlog_get(128)]
            call = f"{max(slow)} ms" if slow else "under 10 ms"
            outcome = _outcome(rig.ending(rid))
            measured = f"{outcome}; a stall of {stall_ms} ms; Redis's longest call took {call}"
            goal = f"{expected}; at most {goal_ms:.0f} ms, two full steps"
            row.append((case, measured, goal, outcome == expected and stall_ms <= goal_ms))
    return row


def _random_ids(count: int, seed: int = 0) -> list[int]:
    return random.Random(count + seed).choices(range(4, VOCAB_SIZE), k=count)


def _full_step_ms(model: Path) -> float:
    """The median of the steps that read two prompts of 4,000 tokens."""
    core = cores.load(model, max_step_tokens=_STEP_ROWS, threads=1)
    for seed in range(2):
        core.add(cores.request(core, seed, _random_ids(4000, seed), max_tokens=1))
    reports = []
    while core.busy:
        reports.append(core.step())
    return 1000 * statistics.median(r.seconds for r in reports if r.rows == _STEP_ROWS)


ROWS: list[Callable[[], Row]] = [costly_grammars, long_prompts, stalls, largest_commands]
