"""What is left on the server and in a worker once every job has expired."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import redis

from tests.soak.rig import QUEUE, WORKERS, Rig
from tests.support.bare import key
from tests.support.waiting import wait_for

_SIZES = {b"hash": "HLEN", b"zset": "ZCARD", b"list": "LLEN", b"stream": "XLEN", b"set": "SCARD"}
_CAPPED = {"wake": 1100, "dead": 1100, "endings": 100_000}  # streams that keep their newest entries
_SPARE_FIELDS = 4  # the fields of `meta` come and go
_SPARE_SERVER_BYTES, _SPARE_WORKER_BYTES = 2**19, 6 * 2**20


@dataclass
class Residue:
    keys: dict[str, int]  # with their sizes; workers' records count as one
    server_bytes: int  # without connections' buffers and the capped streams
    worker_bytes: int  # resident in the first worker and its engine

    def growth(self, base: "Residue") -> Iterator[str]:
        for name, size in self.keys.items():
            if size > _CAPPED.get(name, base.keys.get(name, -_SPARE_FIELDS) + _SPARE_FIELDS):
                yield f"key {name} is left with size {size}"
        if self.server_bytes > base.server_bytes + _SPARE_SERVER_BYTES:
            yield f"server memory grew from {base.server_bytes} to {self.server_bytes} bytes"
        if self.worker_bytes > base.worker_bytes + _SPARE_WORKER_BYTES:
            yield f"worker memory grew from {base.worker_bytes} to {self.worker_bytes} bytes"


def measure(rig: Rig) -> Residue:
    rig.wait_until_whole()
    with rig.server.connect() as bare:
        with suppress(AssertionError):  # what does not go is reported as left
            wait_for(lambda: _has_settled(bare), 15)
        names = [name.decode().removeprefix(key(QUEUE, "")) for name in bare.keys("*")]
        for name in names:
            if not name.startswith("worker:"):
                bare.pexpire(key(QUEUE, name), 0, xx=True)  # as if its time had come
        sizes = Counter()
        for name in [name for name in names if bare.exists(key(QUEUE, name))]:
            command = _SIZES.get(bare.type(key(QUEUE, name)), "STRLEN")
            size = bare.execute_command(command, key(QUEUE, name))
            sizes += {"worker:*": 1} if name.startswith("worker:") else {name: size}
        wait_for(lambda: not bare.info("memory")["lazyfree_pending_objects"])
        memory = bare.info("memory")
        capped = sum(bare.memory_usage(key(QUEUE, name), samples=0) or 0 for name in _CAPPED)
    passing = memory["mem_clients_normal"] + memory["mem_aof_buffer"] + capped
    resident = sum(process.memory_info().rss for process in rig.slots[0].processes())
    return Residue(dict(sizes), memory["used_memory"] - passing, resident)


def _has_settled(bare: redis.Redis) -> bool:
    """Snapshots have been swept, and dead workers struck off."""
    members = bare.zcard(key(QUEUE, "workers")), len(bare.keys(key(QUEUE, "worker:*")))
    return members == (WORKERS, WORKERS) and not bare.exists(key(QUEUE, "sweeps"))
