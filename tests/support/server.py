"""A real server on a unix socket in a folder of its own."""

import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import Self

from tests.support.waiting import wait_for


class RedisServer:
    def __init__(self, *options: str) -> None:
        # Not pytest's tmp_path: the path of a socket may have only about 100 bytes.
        self.folder = Path(tempfile.mkdtemp(prefix="denoised-"))
        self.socket = self.folder / "redis.sock"
        self.url = f"unix://{self.socket}"
        self._options = options
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        shutil.rmtree(self.folder)

    def start(self) -> None:
        program = shutil.which("valkey-server") or shutil.which("redis-server")
        assert program, "The tests need valkey-server or redis-server on PATH."
        place = ("--port", "0", "--unixsocket", str(self.socket), "--dir", str(self.folder))
        command = [program, *place, "--save", "", *self._options]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        wait_for(self._answers)

    def kill(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def _answers(self) -> bool:
        assert self._process is not None and self._process.poll() is None, "The server has exited."
        try:
            with socket.socket(socket.AF_UNIX) as probe:
                probe.connect(str(self.socket))
                probe.sendall(b"PING\r\n")
                return not probe.recv(64).startswith(b"-LOADING")
        except OSError:
            return False
