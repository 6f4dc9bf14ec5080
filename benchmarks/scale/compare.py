"""Denoised beside other job queues and bare streams, each at several settings."""

import json
import subprocess
import sys
import venv
from operator import truediv
from statistics import median

import redis

PEERS = {"arq": "arq==0.28.0", "streaq": "streaq==7.2.0", "taskiq": "taskiq-redis==1.2.4"}
SPEED_UPS = ("uvloop", "hiredis", "orjson")
DEFAULTS = {"max_batch": 64, "log_level": "info", "stream": True}
SETTINGS = {
    "denoised": [*({"max_batch": count} for count in (64, 256, 1024)), DEFAULTS],
    "streams": [{"count": 256}],
    "arq": [{"max_jobs": count} for count in (16, 64, 256, 1024)],
    "streaq": [{"concurrency": count} for count in (16, 64, 256, 1024)],
    "taskiq": [
        {"broker": broker, "tasks": count}
        for broker in ("stream", "list")
        for count in (32, 256, 1024)
    ],
}
FIGURES = {
    "end_to_end": ("End to end, jobs/s", ",.0f"),
    "drain": ("Worker alone", ",.0f"),
    "back_to_back": ("Round trip, ms", ".2f"),
    "after_a_pause": ("After a pause", ".2f"),
}
# The winners of `--all-settings`, and our defaults.
BEST_SETTINGS = {
    "denoised": [{"max_batch": 1024}, DEFAULTS],
    "streams": SETTINGS["streams"],
    "taskiq": [{"broker": "stream", "tasks": 256}, {"broker": "list", "tasks": 32}],
    "arq": [{"max_jobs": 256}],
    "streaq": [{"concurrency": 16}],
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


def compare(url, settings, jobs, rounds, folder):
    """Every round runs each queue once, so a slow minute of the machine weighs on them all."""
    pythons = {name: python_for(name, folder) for name in settings}
    rows = [(name, setting, []) for name in settings for setting in settings[name]]
    for _ in range(rounds):
        for name, setting, found in rows:
            found.append(trial(pythons[name], name, url, setting, jobs))
            print(name, setting, found[-1], file=sys.stderr)
    print(f"| Queue | Setting | {' | '.join(title for title, _ in FIGURES.values())} |")
    print("|---|---|---|---|---|---|")
    for name, setting, found in rows:
        spelled = ", ".join(f"{key}={value}" for key, value in setting.items())
        cells = [spread(column(found, figure), form) for figure, (_, form) in FIGURES.items()]
        print(f"| {name} | {spelled} | {' | '.join(cells)} |")
    print()
    if "denoised" in settings and settings.keys() & PEERS:
        for figure in ("end_to_end", "drain"):
            times = ratios(rows, figure, PEERS, max)
            print(f"{FIGURES[figure][0]}: {times} times the best peer (target: at least 1.5)")
    if "denoised" in settings and "streams" in settings:
        for figure in ("back_to_back", "after_a_pause"):
            times = ratios(rows, figure, ["streams"], min)
            print(f"{FIGURES[figure][0]}: {times} times bare streams (target: at most 3)")


def column(found, figure):
    return [trial[figure] for trial in found]


def spread(values, form):
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def ratios(rows, figure, others, best):
    """Round by round, between the two settings with the best medians."""

    def champion(names):
        return best((column(found, figure) for name, _, found in rows if name in names), key=median)

    return spread(list(map(truediv, champion(["denoised"]), champion(others))), ".2f")
