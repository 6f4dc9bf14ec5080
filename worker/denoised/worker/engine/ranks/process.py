"""A follower's process: it answers rank 0's calls, and watches that rank 0 is not frozen."""

import os
import signal
import threading
import time
from dataclasses import dataclass
from typing import Any

import structlog

from denoised.runtime.channel import BlockingChannel, ChannelClosed
from denoised.runtime.children import connect_to_parent, die_with_parent, ignore_signals
from denoised.runtime.logs import LogFormat, LogLevel, configure_logging
from denoised.worker.engine.ranks.heartbeats import Heartbeats
from denoised.worker.errors import LoadError
from denoised.worker.messages import LoadFailed

log = structlog.get_logger()


@dataclass(frozen=True)
class Start:
    """The first message to a follower. It has no answer."""

    rank: int
    devices: list[str]  # of all the ranks
    heartbeats: int  # the descriptor of their shared file
    timeout_s: float
    kills_leader: bool  # if that is frozen. Not if it is the user's own program
    logging: tuple[LogLevel, LogFormat]
    log_context: dict[str, Any]


def main() -> None:
    ignore_signals()
    die_with_parent()
    leader = connect_to_parent()
    try:
        _serve(leader, leader.receive_one())
    except ChannelClosed:
        os._exit(0)
    except Exception:
        log.exception("rank failed")
    os._exit(1)  # a broken device can hang the interpreter's own exit


def _serve(leader: BlockingChannel, start: Start) -> None:
    configure_logging(*start.logging)
    structlog.contextvars.bind_contextvars(**start.log_context, rank=start.rank)
    # Not at the top: torch takes seconds to import, and we must not outlive rank 0 meanwhile.
    from denoised.worker.engine.ranks.follower import Follower
    from denoised.worker.engine.ranks.group import Group, GroupError

    watched = [0] if start.kills_leader else []
    heartbeats = Heartbeats(start.heartbeats, start.rank, watched, start.timeout_s)
    threading.Thread(target=_watch, args=[heartbeats, start], daemon=True).start()
    follower = Follower(Group(start.rank, start.devices), start.timeout_s)
    while True:
        try:
            leader.send(follower.answer(leader.receive_one()))
        except LoadError as error:
            leader.send(LoadFailed(str(error)))
        except GroupError:
            time.sleep(3 * heartbeats.tick_s)  # for rank 0 to find the rank that died first
            raise


def _watch(heartbeats: Heartbeats, start: Start) -> None:
    while not (fault := heartbeats.tick()):
        pass
    log.error(fault, **start.log_context, rank=start.rank)
    os.kill(os.getppid(), signal.SIGKILL)  # the service then hands the jobs back
    os._exit(1)


if __name__ == "__main__":
    main()
