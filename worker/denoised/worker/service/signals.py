"""SIGTERM, SIGINT and SIGHUP as events."""

import asyncio
import signal


class StopSignals:
    """The first signal asks for a drain. A second one ends it."""

    def __init__(self) -> None:
        self.first = asyncio.Event()
        self.second = asyncio.Event()
        self._heard = False
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._hear)
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as under nohup
            # Never a second signal: a closing terminal and its shell each send one.
            loop.add_signal_handler(signal.SIGHUP, self.first.set)

    def stop(self, *, now: bool) -> None:
        self.first.set()
        if now:
            self.second.set()

    def _hear(self) -> None:
        self.stop(now=self._heard)
        self._heard = True
