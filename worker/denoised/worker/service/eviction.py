"""The start-up check of the server's eviction policy."""

import structlog

from denoised.protocol.health import examine_server
from denoised.protocol.server import Server

log = structlog.get_logger()


async def warn_of_eviction(server: Server) -> None:
    health = await examine_server(server)
    if health.eviction_policy is None:
        log.info("server hides its eviction policy", advice="Make sure that it is noeviction.")
    elif health.eviction_warning:
        log.warning("server can evict jobs", reason=health.eviction_warning)
