"""The keys that Python code names. `lua/layout.lua` describes all of a queue's keys."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Keys:
    prefix: str
    queue: str

    @property
    def shared(self) -> "Keys":
        """The keys that belong to no queue. No queue can have this name."""
        return Keys(self.prefix, "@shared")

    @property
    def settings(self) -> str:
        return self._key("settings")

    @property
    def api_keys(self) -> str:
        return self._key("keys")

    @property
    def endings(self) -> str:
        return self._key("endings")

    @property
    def commands(self) -> str:
        return self._key("commands")

    @property
    def wake(self) -> str:
        return self._key("wake")

    @property
    def model(self) -> str:
        return self._key("model")

    @property
    def workers(self) -> str:
        return self._key("workers")

    def job(self, rid: str) -> str:
        return self._key(f"job:{rid}")

    def reply(self, rid: str) -> str:
        return self._key(f"reply:{rid}")

    def done(self, name: str) -> str:
        return self._key(f"done:{name}")

    def unblock(self, reader: str) -> str:
        return self._key(f"nudge:{reader}")

    def in_any_queue(self, name: str) -> str:
        """A SCAN pattern for the key of this name in each queue under this prefix."""
        return Keys(self.prefix, "*")._key(name)

    def queue_of(self, key: str, name: str) -> str | None:
        match = re.fullmatch(re.escape(self.prefix) + r":\{([^{}]+)\}:" + name, key)
        return match[1] if match else None

    def _key(self, name: str) -> str:
        # The braces keep a queue in one Cluster slot.
        return f"{self.prefix}:{{{self.queue}}}:{name}"
