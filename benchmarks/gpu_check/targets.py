"""The goals for speed, and whether a report meets them."""

from dataclasses import dataclass

H100_TB_PER_S = 3.02  # as `card.rates` measured it
_SAME_CARD = 0.05  # a rate this near is an H100's, and its noise must not move a goal


@dataclass(frozen=True)
class Target:
    case: str
    part: str
    figure: str
    goal: float
    at_least: bool = False
    scales: bool = False  # it is a time on an H100


TARGETS = [
    Target("LLaDA-8B, a step over the weights' read", "steps/llada_8b", "step_over_read", 1.25),
    Target("DiffusionGemma in FP8, a step, ms", "steps/gemma_fp8", "step_ms", 12, scales=True),
    Target("The same with --fp8-head", "steps/gemma_fp8_head", "step_ms", 12, scales=True),
    Target("DiffusionGemma in NVFP4, a step, ms", "steps/gemma_nvfp4", "step_ms", 10, scales=True),
    Target("SDAR-8B, 256 jobs, share of matmul", "steps/sdar_8b", "share_of_matmul", 0.75, True),
    Target("Queue over in process, 1 job", "queue", "share_one_job", 0.95, True),
    Target("Queue over in process, 64 jobs", "queue", "share_many_jobs", 0.95, True),
    Target("An abort less one step, 1 job, ms", "queue", "abort_less_step_ms_one_job", 10),
    Target("An abort less one step, 64 jobs, ms", "queue", "abort_less_step_ms_many_jobs", 10),
]


def judge(report):
    """A row for each target. Only a part that passed on a real card can meet one."""
    slower = H100_TB_PER_S / report["card"]["tb_per_s"]
    rows = []
    for target in TARGETS:
        scaled = target.scales and abs(slower - 1) > _SAME_CARD and not report["rehearsal"]
        goal = target.goal * slower if scaled else target.goal
        result = report["parts"].get(target.part, {})
        measured = result.get("figures", {}).get(target.figure)
        if measured is None:
            verdict = "not measured"
        elif result["status"] != "passed":
            verdict = f"void: {target.part} did not pass"
        elif report["rehearsal"]:
            verdict = "void: a rehearsal"
        else:
            is_met = measured >= goal if target.at_least else measured <= goal
            verdict = "met" if is_met else "missed"
        bound = "at least" if target.at_least else "at most"
        row = {"case": target.case, "measured": measured, "bound": bound, "target": goal}
        rows.append(row | {"verdict": verdict})
    return rows


def as_text(rows):
    for row in rows:
        measured = "" if row["measured"] is None else f"{row['measured']:.3f}"
        goal = f"{row['bound']} {row['target']:.4g}"
        yield f"{row['case']:42}{measured:>9}  {goal:16}{row['verdict']}"
