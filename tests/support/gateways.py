"""Real gateway processes, and the workers behind them."""

import os
import signal
import subprocess
import sys
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from denoised.client import Client
from tests.support.waiting import wait_for
from tests.support.workers import SCRIPTED_CHAT, Fleet, WorkerProcess, records_of

_ROOT = Path(__file__).parents[2]


class GatewayProcess:
    """`denoised gateway` on free ports. Settings are those of `GatewaySettings`."""

    def __init__(
        self, folder: Path, *flags: str, module: str = "denoised.cli", **settings: Any
    ) -> None:
        defaults = {"port": 0, "grpc_port": 0, "data_dir": folder / "data"}
        variables = {
            f"DENOISED_{name.upper()}": ",".join(value) if isinstance(value, list) else str(value)
            for name, value in (defaults | settings).items()
        }
        self._log = folder / f"gateway-{uuid.uuid4().hex[:8]}.log"
        path = os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", module, "gateway", *flags],
                env=os.environ | variables | {"PYTHONPATH": path},
                cwd=folder,
                stdout=log,
                stderr=log,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        print(f"--- gateway\n{self.output[-6000:]}")  # shown if the test has failed

    @property
    def output(self) -> str:
        return self._log.read_text()

    def logged(self, event: str) -> list[dict[str, Any]]:
        return records_of(self.output, event)

    def _ready(self) -> dict[str, Any]:
        wait_for(lambda: self.process.poll() is not None or self.logged("gateway ready"), 120)
        assert self.logged("gateway ready"), self.output
        return self.logged("gateway ready")[0]

    @property
    def url(self) -> str:
        """Such as http://127.0.0.1:41234. Like the ports, it waits until the gateway is ready."""
        return self._ready()["url"]

    @property
    def port(self) -> int:
        return self._ready()["port"]

    @property
    def grpc_port(self) -> int:
        return self._ready()["grpc_port"]

    def peak_bytes(self) -> int:
        """The most memory that it has had since the last call. Linux only."""
        folder = Path(f"/proc/{self.process.pid}")
        peak_kib = (folder / "status").read_text().partition("VmHWM:")[2].split()[0]
        (folder / "clear_refs").write_text("5")
        return 1024 * int(peak_kib)

    def stop(self) -> int:
        """SIGTERM, and the exit status."""
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(120)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


class Site(ExitStack):
    """Queues and gateways under a key prefix of their own. None outlives the `with` block."""

    def __init__(self, redis_url: str, folder: Path) -> None:
        super().__init__()
        self.redis_url = redis_url
        self.key_prefix = f"site-{uuid.uuid4().hex[:12]}"
        self._folder = folder
        self._fleets: dict[str, Fleet] = {}

    def gateway(self, *flags: str, **settings: Any) -> GatewayProcess:
        place = {"redis_url": self.redis_url, "key_prefix": self.key_prefix}
        return self.enter_context(GatewayProcess(self._folder, *flags, **place | settings))

    def worker(
        self, model: str | Path = SCRIPTED_CHAT, queue: str = "default", **settings: Any
    ) -> WorkerProcess:
        """See `Fleet.start`."""
        if queue not in self._fleets:
            (folder := self._folder / queue).mkdir()
            self._fleets[queue] = self.enter_context(Fleet(self.redis_url, queue, folder))
        return self._fleets[queue].start(model, key_prefix=self.key_prefix, **settings)

    def client(self, queue: str = "default") -> Client:
        return self.enter_context(Client(self.redis_url, queue, key_prefix=self.key_prefix))
