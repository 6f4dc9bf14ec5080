"""Write a queue's stored state, with a job in every stage, for later versions to open.

python -m tests.release.store tests/release/stored/NAME.json
"""

import base64
import json
import signal
import sys
import tempfile
from pathlib import Path

import redis

from denoised.client import Client, JobFailed
from tests.support.server import RedisServer
from tests.support.shell import InProcess
from tests.support.waiting import wait_for
from tests.support.workers import Fleet

QUEUE = "stored"


def bare_command(rid):
    given = {"input": {"type": "prompt", "prompt": "bare"}, "sampling_params": {"max_tokens": 4}}
    return json.dumps({"type": "generate", "rid": rid, **given})


def fill(url, client, bare, fleet):
    commands = f"denoised:{{{QUEUE}}}:commands"
    InProcess(Path.cwd(), DENOISED_REDIS_URL=url).output(
        "tenants", "set", "acme", "--max-running", 0
    )
    worker = fleet.start(max_batch=1, lease_s=1)
    client.submit("a", rid="finished", max_tokens=5, notify="feed", user="ann").result()
    try:
        client.submit("fail", rid="failed", max_tokens=9).result()
    except JobFailed:
        bare.xadd(commands, {"data": "no command"})
    running = client.submit("wait", rid="running", max_tokens=8)
    wait_for(lambda: running.info().final_tokens == 3)
    for rid, priority in (("low", -1), ("normal", 0), ("high", 1), ("aborted", 0)):
        client.submit("a", rid=rid, max_tokens=4, priority=priority, notify="feed", user="bob")
    client.submit("a", rid="acme", max_tokens=4, tenant="acme")
    client.job("aborted").abort()
    client.job("aborted").result()
    wait_for(lambda: bare.xlen(commands) == 0)
    worker.signal(signal.SIGKILL)
    worker.wait()
    client.submit("a", rid="unread", max_tokens=4)
    bare.xadd(commands, {"data": bare_command("bare")})


def dump(bare):
    """The server's own serialisation, which later servers read. Passing keys are left out."""
    keys = (key for key in sorted(bare.keys()) if not 0 <= bare.ttl(key) < 600)
    return {key.decode(): base64.b64encode(bare.dump(key)).decode() for key in keys}


def restore(bare, path):
    for key, value in json.loads(path.read_text()).items():
        bare.restore(key, 0, base64.b64decode(value))


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer() as server,
        Fleet(server.url, QUEUE, Path(folder)) as fleet,
        Client(server.url, QUEUE) as client,
        redis.Redis.from_url(server.url) as bare,
    ):
        fill(server.url, client, bare, fleet)
        Path(sys.argv[1]).write_text(json.dumps(dump(bare), indent=1) + "\n")
