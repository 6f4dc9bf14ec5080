"""Short runs of `scripts/soak`."""

import os

import psutil
import pytest

from tests.soak.rig import repair_log
from tests.soak.run import soak
from tests.support.flavours import FLAVOURS, server_program
from tests.support.server import RedisServer


def test_a_repaired_log_never_replays_half_a_script():
    script = "redis.call('XADD', 's', '*', 'a', 1); redis.call('SET', 'k', string.rep('x', 99))"
    with RedisServer("--appendonly", "yes") as server:
        with server.connect() as bare:
            program = psutil.Process(bare.info("server")["process_id"]).exe()
        server.call("SET", "earlier", 1)
        server.call("EVAL", script, 0)
        server.kill()
        [log] = server.folder.rglob("*.incr.aof")
        os.truncate(log, log.stat().st_size - 40)
        repair_log(server, program)
        server.start()
        server.call("EVAL", script, 0)
        server.kill()
        server.start()
        assert server.call("XLEN", "s") == 1


async def test_a_short_soak_loses_and_leaks_nothing():
    report = await soak(jobs=75, faults=3, seed=1)
    assert report["violations"] == []
    assert sum(report["endings"].values()) == 75
    assert report["streams_resumed"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("flavour", FLAVOURS)
async def test_a_soak_on_newer_servers(flavour):
    report = await soak(jobs=150, faults=6, seed=2, server=server_program(flavour))
    assert report["violations"] == []
    assert report["server"].startswith(flavour)


@pytest.mark.slow
async def test_the_soak_finds_planted_bugs():
    found = "\n".join((await soak(jobs=75, faults=3, seed=1, plant=True))["violations"])
    for symptom in ("its deltas spell", "key wake-litter", "server memory", "worker memory"):
        assert symptom in found
