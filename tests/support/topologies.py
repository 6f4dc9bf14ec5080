"""Real Sentinel and Cluster set-ups on 127.0.0.1, with passwords."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from redis.crc import key_slot

from tests.support.server import RedisServer, free_port
from tests.support.waiting import wait_for

PASSWORD, SENTINEL_PASSWORD = "hunter2", "hunter3"
_LOGIN = ("--requirepass", PASSWORD, "--masterauth", PASSWORD, "--repl-diskless-sync-delay", "0")
_DOWN_AFTER_MS = 2000


def replicated(primary: RedisServer) -> None:
    """Wait until the replica has all that the primary has now."""
    with primary.connect(single_connection_client=True) as connection:
        # WAIT covers only what precedes this connection's last write, and this write has no slot.
        connection.execute_command("FUNCTION", "FLUSH")
        wait_for(lambda: connection.wait(1, 1000))


def _is_linked(replica: RedisServer) -> bool:
    return b"master_link_status:up" in replica.call("INFO", "replication")


@dataclass
class Watched:
    primary: RedisServer
    replica: RedisServer
    sentinels: list[RedisServer]

    @property
    def url(self) -> str:
        hosts = ",".join(sentinel.address for sentinel in self.sentinels)
        return f"redis+sentinel://:{PASSWORD}@{hosts}/jobs?sentinel_password={SENTINEL_PASSWORD}"


@contextmanager
def sentinel_set(program: str) -> Iterator[Watched]:
    """A primary, its replica and three Sentinels."""
    with ExitStack() as stack:

        def start(*options: str, **more: str) -> RedisServer:
            return stack.enter_context(RedisServer(*options, program=program, tcp=True, **more))

        primary = start(*_LOGIN)
        replica = start(*_LOGIN, "--replicaof", "127.0.0.1", str(primary.port))
        wait_for(lambda: _is_linked(replica))
        lines = f"""
            sentinel monitor jobs 127.0.0.1 {primary.port} 2
            sentinel auth-pass jobs {PASSWORD}
            sentinel down-after-milliseconds jobs {_DOWN_AFTER_MS}
            sentinel failover-timeout jobs {2 * _DOWN_AFTER_MS}
        """
        sentinels = [start("--requirepass", SENTINEL_PASSWORD, sentinel=lines) for _ in range(3)]
        wait_for(
            lambda: all(len(one.call("SENTINEL", "SENTINELS", "jobs")) == 2 for one in sentinels)
        )
        yield Watched(primary, replica, sentinels)


@dataclass
class Cluster:
    primaries: list[RedisServer]  # each with a third of the slots, in order
    replica: RedisServer  # of the last

    def url(self, *seeds: RedisServer) -> str:
        return f"redis+cluster://:{PASSWORD}@{','.join(seed.address for seed in seeds)}"

    def queue_on(self, shard: int) -> str:
        names = (f"q{number}" for number in range(1000))
        return next(name for name in names if key_slot(name.encode()) in _slots(shard))

    def begin_move(self, queue: str, source: RedisServer, sink: RedisServer) -> None:
        slot = key_slot(queue.encode())
        sink.call("CLUSTER", "SETSLOT", slot, "IMPORTING", source.call("CLUSTER", "MYID"))
        source.call("CLUSTER", "SETSLOT", slot, "MIGRATING", sink.call("CLUSTER", "MYID"))

    def move_a_key(self, queue: str, source: RedisServer, sink: RedisServer) -> bool:
        """The command stream goes last, so that for longest the queue looks to be at the source."""
        keys = source.call("CLUSTER", "GETKEYSINSLOT", key_slot(queue.encode()), 1000)
        if keys:
            key = min(keys, key=lambda key: key.endswith(b":commands"))
            source.call("MIGRATE", "127.0.0.1", sink.port, key, 0, 5000, "AUTH", PASSWORD)
        return bool(keys)

    def end_move(self, queue: str, sink: RedisServer) -> None:
        owner = ("NODE", sink.call("CLUSTER", "MYID"))
        for node in sorted(self.primaries, key=lambda node: node is not sink):
            node.call("CLUSTER", "SETSLOT", key_slot(queue.encode()), *owner)


def _slots(shard: int) -> range:
    return range(16384 * shard // 3, 16384 * (shard + 1) // 3)


@contextmanager
def cluster(program: str) -> Iterator[Cluster]:
    """Three shards, of which the last has a replica."""
    options = (*_LOGIN, "--cluster-enabled", "yes", "--cluster-node-timeout", str(_DOWN_AFTER_MS))
    with ExitStack() as stack:
        buses = [free_port() for _ in range(4)]
        nodes = [
            stack.enter_context(
                RedisServer(*options, "--cluster-port", str(bus), program=program, tcp=True)
            )
            for bus in buses
        ]
        *primaries, replica = nodes
        for shard, node in enumerate(primaries):
            node.call("CLUSTER", "ADDSLOTSRANGE", _slots(shard)[0], _slots(shard)[-1])
            node.call("CLUSTER", "SET-CONFIG-EPOCH", shard + 1)
        for node in nodes:
            for other, bus in zip(nodes, buses, strict=True):
                if other.port < node.port:
                    node.call("CLUSTER", "MEET", "127.0.0.1", other.port, bus)
        last = primaries[-1].call("CLUSTER", "MYID")
        wait_for(lambda: last in replica.call("CLUSTER", "NODES"))
        replica.call("CLUSTER", "REPLICATE", last)
        wait_for(lambda: _is_linked(replica) and all(map(_sees_all, nodes)))
        yield Cluster(primaries, replica)


def _sees_all(node: RedisServer) -> bool:
    is_up = b"cluster_state:ok" in node.call("CLUSTER", "INFO")
    return is_up and b"slave" in node.call("CLUSTER", "NODES")
