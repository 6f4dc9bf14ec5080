"""Runs each part in a process of its own, so that a crash, a hang or a CUDA fault ends only it."""

import faulthandler
import json
import math
import multiprocessing
import os
import pkgutil
import signal
import sys
import tempfile
import time
import traceback
from collections import deque
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

from benchmarks.gpu_check import parts, targets
from denoised.runtime.children import die_with_parent
from denoised.runtime.logs import configure_logging
from denoised.runtime.machine import usable_cpus
from tests.support.workers import records_of

_REHEARSAL = f"{__package__}.rehearsal"
_GB_FOR_A_SHARER = 4
_STACK_S = 1  # before its limit, a part writes where it is to its log
# The engine recovers from these, and its results stay right, so only its log tells.
WARNINGS = ("falling back to the reference kernel", "kernel candidate is wrong")
KEPT_EVENTS = (
    *("model loaded", "kernels tuned"),
    *("kernel cannot be tuned", "kernel candidate cannot run"),
)


class Report:
    """The JSON file, which is whole at every moment, and the log beside it."""

    def __init__(self, path, *, rehearsal, resume):
        self.path, self.log = path, path.with_name(f"{path.stem}.log")
        self.data = {"rehearsal": rehearsal, "card": None, "targets": [], "parts": {}}
        path.parent.mkdir(parents=True, exist_ok=True)
        if resume and path.exists():
            earlier = json.loads(path.read_text())
            if earlier["rehearsal"] != rehearsal:
                raise ValueError("only one of the two runs is a rehearsal")
            self.data |= {"card": earlier["card"], "parts": earlier["parts"]}
        else:
            self.log.write_text("")

    @property
    def results(self):
        return self.data["parts"]

    def with_status(self, status):
        return [name for name, result in self.results.items() if result["status"] == status]

    def save(self):
        if self.data["card"]:
            self.data["targets"] = targets.judge(self.data)
        draft = self.path.with_name(f"{self.path.name}.new")
        draft.write_text(json.dumps(self.data, indent=2) + "\n")
        draft.replace(self.path)


class Runner:
    def __init__(self, report, *, part_limit_s, time_limit_s=None, jobs=None):
        self._report, self._part_limit_s, self._jobs = report, part_limit_s, jobs
        self._deadline = time.monotonic() + (time_limit_s or math.inf)

    def run(self, chosen):
        """Measure the card, then run those parts that have not passed. Raises SystemExit."""
        card, results = self._measure_card(), self._report.results
        todo = []
        for part in chosen:
            if part.name in self._report.with_status("passed"):
                continue
            if reason := part.lacks(card):
                results[part.name] = {"status": "skipped", "reason": reason}
            else:
                results[part.name] = {"status": "unfinished"}
                todo.append(part)
        self._report.save()
        room = min(usable_cpus(), int(card["free_gb"] // _GB_FOR_A_SHARER))
        self._run_all(todo, self._jobs or max(1, room))

    def _measure_card(self):
        report = self._report
        earlier = report.data["card"]
        self._run_all([parts.CARD], 1)
        result = report.results.pop(parts.CARD.name, {"status": "unfinished"})
        if result["status"] != "passed":
            sys.exit("; ".join(result.get("faults", [])) or "The time limit is too short.")
        card = result["figures"]
        if earlier and earlier["name"] != card["name"]:
            report.save()
            sys.exit(f"{report.path} is from another card, {earlier['name']}. Leave out --resume.")
        report.data["card"] = card
        return card

    def _run_all(self, todo, jobs):
        waiting, running = deque(todo), {}
        try:
            while running or (waiting and time.monotonic() < self._deadline):
                while waiting and _has_room(waiting[0], running.values(), jobs):
                    if (left_s := self._deadline - time.monotonic()) <= 0:
                        break
                    limit_s = min(self._part_limit_s, left_s)
                    run = _Run(waiting.popleft(), limit_s, self._report.data["rehearsal"])
                    running[run.pipe], self._report.results[run.part.name] = run, run.result
                first_end = min((run.ends_at for run in running.values()), default=0)
                ready = wait(running, max(0, first_end - time.monotonic()))
                for pipe, run in list(running.items()):
                    if self._has_ended(run, is_ready=pipe in ready):
                        self._record(running.pop(pipe))
                self._report.save()
        finally:
            for run in running.values():
                self._record(run)
            self._report.save()

    def _has_ended(self, run, *, is_ready):
        if is_ready:
            return run.receive()
        if time.monotonic() < run.ends_at:
            return False
        if run.limit_s == self._part_limit_s:  # and not cut short by the whole run's limit
            run.result["faults"].append(f"It did not end in {run.limit_s:g} s.")
        return True

    def _record(self, run):
        log, result = run.close(), run.result
        with self._report.log.open("a") as file:
            file.write(f"===== {run.part.name}: {result['status']}\n{log}\n")
        print(f"{result['status']:11}{result['seconds']:4.0f} s  {run.part.name}", flush=True)
        for fault in result["faults"]:
            print(f"    {fault:.400}", flush=True)


def _has_room(part, running, jobs):
    everything = [part, *(run.part for run in running)]
    return not running or (len(everything) <= jobs and not any(each.gb for each in everything))


class _Run:
    """One part's process, and its result so far."""

    def __init__(self, part, limit_s, rehearsal):
        self.part, self.limit_s, self._is_done = part, limit_s, False
        self.result = {"status": "unfinished", "faults": [], "figures": {}}
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._log = Path(self._folder.name, "part.log")
        self._log.touch()
        # A fork saves importing torch again, but cannot use CUDA if an import has touched it.
        context = multiprocessing.get_context("forkserver" if rehearsal else "spawn")
        context.set_forkserver_preload([_REHEARSAL])
        self.pipe, theirs = context.Pipe(duplex=False)
        arguments = part, theirs, self._log, limit_s, rehearsal
        self._process = context.Process(target=_work, args=arguments)
        with theirs:
            self._process.start()
        self._started = time.monotonic()
        self.ends_at = self._started + limit_s

    def receive(self):
        """Take one message, and say whether the part has ended."""
        try:
            figures = json.loads(self.pipe.recv())
        except EOFError:
            self._process.join(5)
            code = self._process.exitcode
            how = signal.strsignal(-code) if code and code < 0 else f"exit code {code}"
            self.result["faults"].append(f"Its process died: {how}.")
            return True
        if figures is None:
            self._is_done = True
        else:
            self.result["faults"] += figures.pop("faults", [])
            self.result["figures"] |= figures
        return self._is_done

    def close(self):
        """End the process and what it started, complete the result, and return the log."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()  # it may not have its own group yet
        self._process.join(30)  # a stuck driver can keep a process for ever
        self.pipe.close()
        log, result = self._log.read_text(errors="replace"), self.result
        self._folder.cleanup()
        warned = [json.dumps(each) for event in WARNINGS for each in records_of(log, event)]
        result["faults"] += warned[:5]
        result["seconds"] = time.monotonic() - self._started
        if self.part.gb:
            result["logged"] = [each for event in KEPT_EVENTS for each in records_of(log, event)]
            result["faults"] += [
                f"The graphs took {load['graph_gb']} GB, but had {load['graph_planned_gb']} GB."
                for load in records_of(log, "model loaded")
                if load.get("graph_gb", 0) > load.get("graph_planned_gb", 0)
            ]
        if result["faults"]:
            result |= {"status": "failed", "log_end": log[-3000:]}
        elif self._is_done:
            result["status"] = "passed"
        return log


def _work(part, pipe, log, limit_s, rehearsal):
    os.setsid()
    die_with_parent()
    with log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    multiprocessing.set_start_method("fork", force=True)  # or tqdm's lock is reported as leaked
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(limit_s - _STACK_S, 0.1))
    tempfile.tempdir = str(log.parent)  # which is removed however the part ends
    configure_logging("debug", "json")
    if not part.gb:
        os.environ["OMP_NUM_THREADS"] = "1"
    try:
        if rehearsal:
            pkgutil.resolve_name(f"{_REHEARSAL}:install")(setattr)
        for figures in pkgutil.resolve_name(part.work)(*part.arguments):
            pipe.send(json.dumps(figures))
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        said = str(error) if isinstance(error, SystemExit) else f"{error!r:.1000}"
        pipe.send(json.dumps({"faults": [said]}))
    sys.stdout.flush()
    pipe.send("null")
    os._exit(0)  # a broken device can hang the interpreter's own exit
