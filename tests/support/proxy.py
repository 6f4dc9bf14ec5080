"""A proxy that loses one reply: the server has acted, and the caller cannot know."""

import selectors
import socket
import threading
from contextlib import suppress
from pathlib import Path
from typing import Self


class LossyProxy:
    def __init__(self, target: Path) -> None:
        path = target.with_name("proxy.sock")
        self.url = f"unix://{path}"
        self.losses = 0
        self._target = str(target)
        self._markers: tuple[bytes, bytes] | None = None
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

    def lose_reply(self, *, request_has: bytes, reply_has: bytes = b"") -> None:
        self._markers = (request_has, reply_has)

    def _run(self) -> None:
        while self._open:
            for key, _ in self._selector.select(0.05):
                if key.fileobj is self._listener:
                    self._accept()
                elif key.fileobj.fileno() != -1 and not self._forward(key.fileobj, key.data):
                    for end in (key.fileobj, key.data):
                        self._selector.unregister(end)
                        end.close()

    def _accept(self) -> None:
        caller, _ = self._listener.accept()
        upstream = socket.socket(socket.AF_UNIX)
        upstream.connect(self._target)
        self._requests[upstream] = b""
        self._selector.register(caller, selectors.EVENT_READ, upstream)
        self._selector.register(upstream, selectors.EVENT_READ, caller)

    def _forward(self, source: socket.socket, sink: socket.socket) -> bool:
        with suppress(OSError):
            data = source.recv(1 << 20)
            if sink in self._requests:
                self._requests[sink] = data
            elif self._is_marked(self._requests[source], data):
                self._markers = None
                self.losses += 1
                return False
            sink.sendall(data)
            return bool(data)
        return False

    def _is_marked(self, request: bytes, reply: bytes) -> bool:
        if self._markers is None or reply.startswith(b"-NOSCRIPT"):
            return False
        return self._markers[0] in request and self._markers[1] in reply
