"""Time the queue with a model that costs nothing, on a private Redis.

python -m benchmarks.scale                                  # everything
python -m benchmarks.scale compare --queues denoised streams
"""

import argparse
import os
import socket
from pathlib import Path

from benchmarks.scale import alone, tenants, timeline
from benchmarks.scale.compare import BEST_SETTINGS, SETTINGS, compare
from tests.support.server import RedisServer

ALONE = {
    "open": alone.open_jobs,
    "backlog": alone.backlog,
    "abort": alone.aborts,
    "steps": alone.steps,
    "newcomer": tenants.newcomer,
    "weights": tenants.weights,
    "tenants": tenants.claims,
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
    parser.add_argument("--queues", nargs="+", choices=SETTINGS, default=list(BEST_SETTINGS))
    parser.add_argument("--rounds", type=int, default=5, help="of the comparison")
    parser.add_argument("--all-settings", action="store_true", help="not only each queue's best")
    parser.add_argument(
        "--peers",
        type=Path,
        default=Path.home() / ".cache" / "denoised-peers",
        help="the folder of the peers' environments; missing ones are built",
    )
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    if min(args.jobs, args.rounds) < 1:
        parser.error("--jobs and --rounds should be at least 1")
    known = SETTINGS if args.all_settings else BEST_SETTINGS
    settings = {name: known[name] for name in args.queues}
    paths = (str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))  # for every child process
    port = free_port()
    with RedisServer("--port", str(port), "--bind", "127.0.0.1"):
        url = f"redis://127.0.0.1:{port}"
        for part in args.parts or PARTS:
            if part == "compare":
                compare(url, settings, args.jobs, args.rounds, args.peers)
            else:
                ALONE[part](url, args.jobs)
            print(flush=True)


if __name__ == "__main__":
    main()
