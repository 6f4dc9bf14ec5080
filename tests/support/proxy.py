"""A proxy that cuts a connection at a chosen call. The caller cannot know if the server acted."""

import selectors
import socket
import threading
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

# What marks each of a worker's calls, and the reply that matters.
CALLS = {
    "read": (b"XREADGROUP", b"the-job"),
    "intake": (b"max_waiting_per_user", b""),
    "claim": (b"greedy", b"the-job"),
    "delta": (b"token_offset", b""),
    "ending": (b"finish_reason", b""),
}


class _Trap(NamedTuple):
    request_has: bytes
    reply_has: bytes | None  # None: the request itself is lost


class LossyProxy:
    def __init__(self, target: Path) -> None:
        path = target.with_name(f"{uuid.uuid4().hex[:8]}.sock")
        self.url = f"unix://{path}"
        self.losses = 0
        self._target = str(target)
        self._trap: _Trap | None = None
        self._listener = socket.create_server(str(path), family=socket.AF_UNIX)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._requests: dict[socket.socket, bytes] = {}  # the last one sent on each upstream
        self._open = True
        self._thread = threading.Thread(target=self._run)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._open = False
        self._thread.join()
        for key in list(self._selector.get_map().values()):
            key.fileobj.close()
        self._selector.close()

    def lose_request(self, *, request_has: bytes) -> None:
        """The server gets only the first half of the next such request."""
        self._trap = _Trap(request_has, None)

    def lose_reply(self, *, request_has: bytes, reply_has: bytes = b"") -> None:
        """The server carries out the next such request, and its reply goes nowhere."""
        self._trap = _Trap(request_has, reply_has)

    def _run(self) -> None:
        while self._open:
            for key, _ in self._selector.select(0.05):
                if key.fileobj is self._listener:
                    self._accept()
                elif key.fileobj.fileno() != -1 and not self._forward(key.fileobj, key.data):
                    for end in (key.fileobj, key.data):
                        self._requests.pop(end, None)
                        self._selector.unregister(end)
                        end.close()

    def _accept(self) -> None:
        caller, _ = self._listener.accept()
        upstream = socket.socket(socket.AF_UNIX)
        if upstream.connect_ex(self._target):  # the server is down
            caller.close()
            upstream.close()
            return
        self._requests[upstream] = b""
        self._selector.register(caller, selectors.EVENT_READ, upstream)
        self._selector.register(upstream, selectors.EVENT_READ, caller)

    def _forward(self, source: socket.socket, sink: socket.socket) -> bool:
        with suppress(OSError):
            data = source.recv(1 << 20)
            if sink in self._requests:
                self._requests[sink] = data
                if self._springs(data, None):
                    sink.sendall(data[: len(data) // 2])
                    return False
            elif not data.startswith(b"-NOSCRIPT") and self._springs(self._requests[source], data):
                return False
            sink.sendall(data)
            return bool(data)
        return False

    def _springs(self, request: bytes, reply: bytes | None) -> bool:
        trap = self._trap
        if trap is None or trap.request_has not in request:
            return False
        if (trap.reply_has is None) != (reply is None) or (trap.reply_has or b"") not in (
            reply or b""
        ):
            return False
        self._trap = None
        self.losses += 1
        return True
