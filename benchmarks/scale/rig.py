"""An empty server and one real worker, with meters on both."""

import io
import tempfile
import time
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import psutil
import redis

from denoised.client import Client
from tests.support.bare import add, generate, key
from tests.support.waiting import wait_for
from tests.support.workers import Fleet

QUEUE = "scale"


class Rig:
    def __init__(self, url, bare, client, fleet):
        self.url, self.bare, self.client, self._fleet = url, bare, client, fleet
        self._processes = []

    def start_worker(self, **settings):
        worker = self._fleet.start(
            wait=False, max_waiting=10**6, **{"log_level": "warning"} | settings
        )
        wait_for(lambda: self.client.status().workers)
        service = psutil.Process(worker.process.pid)
        self._processes = [service, *service.children()]
        return worker

    def add_jobs(self, numbers, prompt="go", then=None, **sampling):
        """By bare XADD. The command `then` follows in the same pipeline."""
        with self.bare.pipeline(transaction=False) as pipe:
            for number in numbers:
                command = generate(f"n{number}", prompt, **sampling)
                add(pipe, QUEUE, command | {"user": f"user{number % 100}"})
            if then:
                add(pipe, QUEUE, then)
            pipe.execute()

    def wait_for_intake(self):
        wait_for(lambda: not self.bare.xlen(key(QUEUE, "commands")))

    def wait_for_event(self, rid):
        return self.bare.xread({key(QUEUE, f"reply:{rid}"): "0"}, block=60_000)[0][1]

    def meters(self):
        """Seconds: on the clock, of the server's CPU, and of the worker's."""
        cpu = self.bare.info("cpu")
        worker = sum(sum(process.cpu_times()[:2]) for process in self._processes)
        return time.perf_counter(), cpu["used_cpu_sys"] + cpu["used_cpu_user"], worker

    def since(self, before):
        return [now - then for now, then in zip(self.meters(), before, strict=True)]


@contextmanager
def rig(url):
    with (
        redis.Redis.from_url(url, socket_timeout=None) as bare,
        Client(url, QUEUE) as client,
        tempfile.TemporaryDirectory() as folder,
    ):
        bare.flushall()
        fleet = Fleet(url, QUEUE, Path(folder))
        try:
            yield Rig(url, bare, client, fleet)
        finally:
            with redirect_stdout(io.StringIO()):  # it prints its workers' logs
                fleet.__exit__()
