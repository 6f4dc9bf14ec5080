"""Whether a server's settings could cost jobs."""

from dataclasses import dataclass
from typing import Any

from denoised.protocol.outage import ServerDown, ServerFault
from denoised.protocol.server import Server


@dataclass(frozen=True)
class Health:
    """Each is None if the server keeps it from us, as an ACL or a managed service may."""

    version: str | None
    eviction_policy: str | None
    append_only: bool | None

    @property
    def eviction_warning(self) -> str | None:
        if self.eviction_policy in (None, "noeviction"):
            return None
        return f"maxmemory-policy is {self.eviction_policy}, which can drop jobs. Use noeviction."

    @property
    def warnings(self) -> list[str]:
        unknown = "Its maxmemory-policy cannot be read. Make sure that it is noeviction."
        volatile = "appendonly is off, so a crash loses the jobs since the last snapshot."
        found = [
            self.eviction_warning if self.eviction_policy else unknown,
            volatile if self.append_only is False else None,
        ]
        return [warning for warning in found if warning]


async def examine_server(server: Server) -> Health:
    """Of the server that holds the queue now. Raises ServerDown."""
    lines = (await _if_allowed(server, "INFO") or b"").decode(errors="replace").splitlines()
    info = dict(line.split(":", 1) for line in lines if ":" in line)
    policy = info.get("maxmemory_policy")
    if policy is None and (pair := await _if_allowed(server, "CONFIG", "GET", "maxmemory-policy")):
        policy = pair[1].decode()
    name = "Valkey" if "valkey_version" in info else "Redis"
    version, logged = info.get(f"{name.lower()}_version"), info.get("aof_enabled")
    return Health(version and f"{name} {version}", policy, logged == "1" if logged else None)


async def _if_allowed(server: Server, *command: str) -> Any:
    try:
        return await server.call(*command)
    except ServerDown:
        raise
    except ServerFault:
        return None
