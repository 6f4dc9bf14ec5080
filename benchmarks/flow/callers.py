"""What one large request, dead link or slow reader costs at the gateway, client and commands."""

import json
import signal
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import psutil

from denoised.client import Client, DenoisedError
from tests.gateway.large import ANSWERS, BODIES, IMAGES, RESPONSES, TEXTS
from tests.gateway.web import CHAT, post, said
from tests.support.gateways import Site
from tests.support.proxy import DOWN, UP, LossyProxy
from tests.support.server import RedisServer
from tests.support.shell import Shell
from tests.support.waiting import wait_for

STALL_MS = 50
TOKENIZE_MB = 100
CROWD, CROWD_BUDGET_MB, CROWD_MB = 40, 256, 400
READERS, READERS_MB = 100, 60


@contextmanager
def _site():
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer() as server,
        Site(server.url, Path(folder)) as site,
    ):
        yield site


def _warm_gateway(site, **settings):
    """What a gateway does only once, such as loading the tokenizer, is done."""
    gateway = site.gateway(module="benchmarks.flow.timed_gateway", worker_silence_s=600, **settings)
    wait_for(lambda: post(gateway, "/tokenize", messages=said("a")).status_code == 200)
    post(gateway, CHAT, messages=said("a"))
    post(gateway, RESPONSES, input="a")
    return gateway


def _longest_turn_ms(gateway):
    """Since the last call."""
    seen = len(gateway.logged("longest turn"))
    gateway.process.send_signal(signal.SIGUSR1)
    return wait_for(lambda: gateway.logged("longest turn")[seen:])[0]["ms"]


def _resident_bytes(gateway):
    """Now. Its peak starts from here."""
    gateway.peak_bytes()
    return psutil.Process(gateway.process.pid).memory_info().rss


def _stall(gateway, title, requests):
    stalls = {}
    _longest_turn_ms(gateway)
    for name, request in requests.items():
        status, answer = request.send(gateway)
        assert status == request.status, (name, status, answer[:300])
        stalls[name] = _longest_turn_ms(gateway)
    worst = max(stalls, key=stalls.get)
    measured = f"Others wait {stalls[worst]:.0f} ms of CPU time at most ({worst})"
    return (
        f"{title}, in {len(stalls)} shapes",
        measured,
        f"Under {STALL_MS} ms",
        stalls[worst] < STALL_MS,
    )


def large_bodies():
    with _site() as site:
        site.worker("parrot", lease_s=600)
        gateway = _warm_gateway(site)
        return [
            _stall(gateway, "A body near the gateway's limit", BODIES),
            _stall(gateway, "A large answer", ANSWERS),
        ]


def large_images():
    with _site() as site:
        site.worker("parrot", lease_s=600)
        return [_stall(_warm_gateway(site), "A body with images, near its limit", IMAGES)]


def many_large_bodies():
    return _crowd(BODIES["one text"])


def many_large_images():
    return _crowd(IMAGES["one photo"])


def _crowd(request):
    data = request.data()
    with _site() as site, ThreadPoolExecutor(CROWD) as pool:
        site.worker("parrot", lease_s=600)
        gateway = _warm_gateway(site, max_buffer_bytes=CROWD_BUDGET_MB * 10**6)
        before = _resident_bytes(gateway)
        statuses = [*pool.map(lambda _: request.send(gateway, data)[0], range(CROWD))]
        grown_mb = (gateway.peak_bytes() - before) / 1e6
    budget = f"{CROWD_BUDGET_MB} MB as `--max-buffer-bytes`"
    case = f"{CROWD} bodies of {len(data) / 1e6:.0f} MB at once, with {budget}"
    measured = f"{grown_mb:.0f} MB more; {statuses.count(429)} got a 429"
    met = grown_mb < CROWD_MB and set(statuses) <= {429, request.status}
    return [(case, measured, f"Under {CROWD_MB} MB more", met)]


def tokenize():
    with _site() as site:
        site.worker("parrot")
        gateway = _warm_gateway(site)
        before = _resident_bytes(gateway)
        stall = _stall(gateway, "2 MB to `/tokenize`", TEXTS)
        grown_mb = (gateway.peak_bytes() - before) / 1e6
    goal = f"Under {TOKENIZE_MB} MB more"
    return [(stall[0], f"{grown_mb:.0f} MB more", goal, grown_mb < TOKENIZE_MB), stall]


def slow_readers():
    """Each has more to read than its socket holds."""
    with _site() as site, ExitStack() as stack:
        site.worker("parrot", lease_s=600)
        gateway = _warm_gateway(site)
        # Finished before anyone follows it, so that every reader is as far behind as can be.
        answer = post(gateway, RESPONSES, input="z" * 3000, top_logprobs=20).json()
        before = _resident_bytes(gateway)
        for _ in range(READERS):
            reader = stack.enter_context(socket.socket())
            reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            reader.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)  # a small send buffer too
            reader.connect(("127.0.0.1", gateway.port))
            path = f"{RESPONSES}/{answer['id']}?stream=true"
            reader.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        _wait_until_idle(psutil.Process(gateway.process.pid))
        grown_mb = (gateway.peak_bytes() - before) / 1e6
    case = f"{READERS} callers ask for a stream of 16 MB, and read none of it"
    return [(case, f"{grown_mb:.0f} MB more", f"Under {READERS_MB} MB more", grown_mb < READERS_MB)]


def _wait_until_idle(process):
    wait_for(lambda: process.cpu_percent(1.0) < 10)


def dead_link():
    def waited_s(fault):
        with RedisServer() as server, LossyProxy(server.socket) as link, ExitStack() as stack:
            job = stack.enter_context(Client(link.url, "q")).submit("a")
            if fault == "slow":
                link.bytes_per_s = 50
            else:
                stack.enter_context(link.dropping(*fault))
            began = time.monotonic()
            try:
                job.result(timeout=2)
            except DenoisedError:
                return time.monotonic() - began

    with ThreadPoolExecutor() as pool:
        longest_s = max(pool.map(waited_s, [(UP, DOWN), (UP,), (DOWN,), "slow"]))
    case = "`result(timeout=2)` on a black hole, a one-way drop and a slow link"
    return [(case, f"{longest_s:.1f} s at most", "Under 3 s", longest_s < 3)]


def full_redis():
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer() as server,
        Site(server.url, Path(folder)) as site,
    ):
        site.worker()
        server.call("CONFIG", "SET", "maxmemory", 1)
        (Path(folder) / "in.jsonl").write_text(json.dumps({"prompt": "a"}))
        place = {"DENOISED_REDIS_URL": server.url, "DENOISED_KEY_PREFIX": site.key_prefix}
        with closing(Shell(Path(folder), **place)) as shell:
            running = shell.start("batch", "in.jsonl", "out.jsonl")
            deadline = time.monotonic() + 20
            wait_for(lambda: "\n" in running.visible or time.monotonic() > deadline)
            words = running.visible.partition("\n")[0].replace(str(server.socket), "ADDRESS")
    return [
        ("`batch` on a full Redis", words or "Silence", "It says why it waits", "memory" in words)
    ]


ROWS = [
    large_bodies,
    large_images,
    many_large_bodies,
    many_large_images,
    tokenize,
    slow_readers,
    dead_link,
    full_redis,
]
