"""Time the queue with a model that costs nothing, on a private server.

python -m benchmarks.scale                                  # everything
python -m benchmarks.scale compare --queues denoised streams
"""

import argparse
import os
import socket
from pathlib import Path

from benchmarks.scale import alone, timeline
from benchmarks.scale.compare import SETTINGS, compare
from tests.support.server import RedisServer

ALONE = {
    "open": alone.open_jobs,
    "backlog": alone.backlog,
    "abort": alone.aborts,
    "steps": alone.steps,
    "timeline": timeline.timeline,
}
PARTS = ["compare", *ALONE]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--jobs", type=int, default=4000, help="in each measurement")
    parser.add_argument("--queues", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument(
        "--peers",
        type=Path,
        default=Path.home() / ".cache" / "denoised-peers",
        help="the folder of the peers' environments; missing ones are built",
    )
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    if args.jobs < 1:
        parser.error("--jobs should be at least 1")
    paths = (str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))  # for every child process
    port = free_port()
    with RedisServer("--port", str(port), "--bind", "127.0.0.1"):
        url = f"redis://127.0.0.1:{port}"
        for part in args.parts or PARTS:
            if part == "compare":
                compare(url, args.queues, args.jobs, args.peers)
            else:
                ALONE[part](url, args.jobs)
            print(flush=True)


if __name__ == "__main__":
    main()
