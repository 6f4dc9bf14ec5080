"""How `scripts/gpu-check` chooses, runs, survives and reports its parts."""

import json
import sys

import psutil
import pytest

from benchmarks.gpu_check import command, parts, runner, targets
from tests.support import golden
from tests.support.waiting import wait_for
from tests.support.workers import has_ended


def planted(name, work, *arguments, **more):
    return parts.Part(name, "", f"tests.worker.kernels.cuda.planted:{work}", arguments, **more)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.json"


@pytest.fixture
def run(monkeypatch, out):
    def main(listed, *flags, card=()):
        monkeypatch.setattr(parts, "PARTS", listed)
        monkeypatch.setattr(parts, "CARD", planted("card", "card", *card))
        monkeypatch.setattr(command, "unwind_on_signals", lambda: None)
        monkeypatch.setattr(sys, "argv", ["gpu-check", "--out", str(out), *flags])
        return command.main(), json.loads(out.read_text())["parts"]

    return main


def test_a_part_that_goes_wrong_keeps_its_figures_and_ends_no_other(run, out):
    listed = [planted(name, name) for name in ("raises", "crashes", "falls_back")]
    listed += [planted("wrong", "gives", {"faults": ["tokens: [1]"]})]
    listed += [planted("overspends", "overspends", gb=1)]
    listed += [planted("fp8", "raises", needs=("fp8",), gb=45), planted("last", "reads", out)]
    code, results = run(listed, "--jobs", "2")
    statuses = [result["status"] for result in results.values()]
    assert (code, statuses) == (1, [*["failed"] * 5, "skipped", "passed"])
    assert results["raises"]["faults"] == ["RuntimeError('CUDA error: misaligned address')"]
    assert results["crashes"]["faults"] == ["Its process died: Segmentation fault."]
    assert results["raises"]["figures"] == results["crashes"]["figures"] == {"first": 1}
    assert "in crashes" in results["crashes"]["log_end"]
    assert '"operation": "attend"' in results["falls_back"]["faults"][0]
    assert "pid" in results["wrong"]["figures"]
    assert results["fp8"]["reason"] == "needs fp8 and 45 GB free"
    assert "===== raises: failed\nTraceback" in out.with_suffix(".log").read_text()


@pytest.mark.slow
def test_a_part_that_hangs_is_ended_with_its_children_and_says_where_it_was(run):
    listed = [planted("hangs", "hangs"), planted("next", "gives", {})]
    code, results = run(listed, "--part-limit", "5", "--jobs", "1")
    assert (code, results["next"]["status"]) == (1, "passed")
    assert results["hangs"]["faults"] == ["It did not end in 5 s."]
    assert "in hangs" in results["hangs"]["log_end"]
    pid = results["hangs"]["figures"]["child"]
    wait_for(lambda: not psutil.pid_exists(pid) or has_ended(psutil.Process(pid)), 10)


@pytest.mark.slow
def test_a_run_that_is_out_of_time_is_resumed_on_the_same_card_only(run):
    first, last = planted("first", "gives", {}), planted("last", "gives", {})
    code, before = run([first, planted("long", "hangs"), last], "--time-limit", "5", "--jobs", "1")
    assert (code, [r["status"] for r in before.values()]) == (3, ["passed", *["unfinished"] * 2])
    listed = [first, planted("long", "gives", {}), last]
    with pytest.raises(SystemExit, match="from another card, H100"):
        run(listed, "--resume", card=["H200"])
    with pytest.raises(SystemExit, match="2"):
        run(listed, "--resume", "--rehearse")
    code, after = run(listed, "--resume")
    assert (code, after["first"]) == (0, before["first"])


def test_a_part_that_needs_memory_has_the_card_to_itself(run):
    listed = [planted(name, "spans", gb=gb) for name, gb in {"a": 0, "b": 20, "c": 0}.items()]
    _, results = run(listed, "--jobs", "3")
    times = [time for result in results.values() for time in result["figures"].values()]
    assert len(times) == 6 and times == sorted(times)


def test_parts_are_chosen_by_name_group_or_stage_and_checks_come_first():
    def names(only, skip=()):
        return [part.name for part in parts.choose(only, list(skip))]

    assert names(["queue", "lora"]) == ["lora", "queue"]
    assert names(["golden"]) == [f"golden/{family}" for family in golden.MODELS]
    assert set(names(["targets"])) == {target.part for target in targets.TARGETS}
    assert (
        names([], ["targets", "extras"]) == names(["checks"]) == names([])[: len(names(["checks"]))]
    )
    with pytest.raises(ValueError, match="no part gold"):
        names([], ["gold"])


@pytest.mark.parametrize(
    ("tb_per_s", "status", "step_ms", "goal", "verdict"),
    [
        (2.95, "passed", 12.1, 12, "missed"),
        (3.02, "passed", 11.9, 12, "met"),
        (1.51, "passed", 23.9, 24, "met"),
        (6.04, "passed", 6.1, 6, "missed"),
        (3.02, "failed", 1.0, 12, "void: steps/gemma_fp8 did not pass"),
    ],
)
def test_times_are_scaled_by_the_memory_rate(tb_per_s, status, step_ms, goal, verdict):
    results = {"steps/gemma_fp8": {"status": status, "figures": {"step_ms": step_ms}}}
    results["steps/sdar_8b"] = {"status": "passed", "figures": {"share_of_matmul": 0.74}}
    rows = targets.judge({"rehearsal": False, "card": {"tb_per_s": tb_per_s}, "parts": results})
    assert [(row["target"], row["verdict"]) for row in (rows[0], rows[1], rows[4])] == [
        (1.25, "not measured"),
        (pytest.approx(goal), verdict),
        (0.75, "missed"),
    ]


def test_the_log_events_that_it_looks_for_are_still_the_engines():
    source = "".join(path.read_text() for path in (golden.GOLDEN / "../../worker").rglob("*.py"))
    events = [*runner.WARNINGS, *runner.KEPT_EVENTS]
    assert [event for event in events if f'"{event}"' not in source] == []
