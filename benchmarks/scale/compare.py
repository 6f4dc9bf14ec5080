"""Denoised beside other job queues and bare streams, each at several settings."""

import json
import subprocess
import sys
import venv

import redis

PEERS = {"arq": "arq==0.28.0", "streaq": "streaq==7.2.0", "taskiq": "taskiq-redis==1.2.4"}
SPEED_UPS = ("uvloop", "hiredis", "orjson")
SETTINGS = {
    "denoised": [
        {"max_batch": 256},
        {"max_batch": 64},
        {"max_batch": 64, "log_level": "info", "stream": True},  # the defaults
    ],
    "streams": [{"count": 256}],
    "arq": [{"max_jobs": count} for count in (16, 64, 256)],
    "streaq": [{"concurrency": count} for count in (16, 64, 256)],
    "taskiq": [
        {"broker": broker, "tasks": count} for broker in ("stream", "list") for count in (32, 256)
    ],
}


def python_for(name, folder):
    """A peer's own environment, which is built if it is not there: they pin other redis-pys."""
    if name not in PEERS:
        return sys.executable
    home = folder / PEERS[name].partition("==")[0]
    python = home / "bin" / "python"
    if not python.exists():
        venv.create(home, with_pip=True)
    if subprocess.run([python, "-c", f"import {name}, uvloop"], capture_output=True).returncode:
        subprocess.run([python, "-m", "pip", "install", "-q", PEERS[name], *SPEED_UPS], check=True)
    return python


def trial(python, name, url, setting, jobs):
    with redis.Redis.from_url(url) as server:
        server.flushall()
    command = [python, "-m", "benchmarks.scale.trial", name, url, json.dumps(setting), str(jobs)]
    return json.loads(subprocess.check_output(command))


def compare(url, names, jobs, folder):
    pythons = {name: python_for(name, folder) for name in names}
    print(
        "| Queue | Setting | End to end, jobs/s | Worker alone | Round trip, ms | After a pause |"
    )
    print("|---|---|---|---|---|---|")
    found = {name: [] for name in names}
    for name in names:
        for setting in SETTINGS[name]:
            found[name].append(row := trial(pythons[name], name, url, setting, jobs))
            spelled = ", ".join(f"{key}={value}" for key, value in setting.items())
            rates = f"{row['end_to_end']:,.0f} | {row['drain']:,.0f}"
            times = f"{row['back_to_back']:.2f} | {row['after_a_pause']:.2f}"
            print(f"| {name} | {spelled} | {rates} | {times} |", flush=True)
    print()
    if "denoised" in found:
        print_ratios(found)


def print_ratios(found):
    ours = found["denoised"]
    if peers := [row for name in PEERS for row in found.get(name, [])]:
        for figure in ("end_to_end", "drain"):
            ratio = max(row[figure] for row in ours) / max(row[figure] for row in peers)
            print(f"{figure}: {ratio:.2f}x the best peer (target: at least 1.5x)")
    for figure in ("back_to_back", "after_a_pause") if "streams" in found else ():
        ratio = min(row[figure] for row in ours) / found["streams"][0][figure]
        print(f"{figure}: {ratio:.2f}x bare streams (target: at most 3x)")
