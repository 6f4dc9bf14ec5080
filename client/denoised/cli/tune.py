"""The `tune` command: the flags, the table and the chart of `denoised.batch.tune`."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from string import ascii_letters
from typing import Annotated, Any

import typer

from denoised.batch.options import ReadOptions
from denoised.batch.requests import PromptReader
from denoised.batch.source import Source
from denoised.batch.tune.examples import Example, TuneOptions, read_examples
from denoised.batch.tune.figures import Estimate, Figures, Measure, compare, fastest_within
from denoised.batch.tune.trials import EXACT, Runner, Setting, parse_setting
from denoised.cli.errors import CommandError
from denoised.cli.flags import Flags
from denoised.cli.prompts import ConstraintFlags, PromptFlags, submit_options
from denoised.cli.sampling import Sampling
from denoised.cli.screen import count, note, print_rows, progress_bar
from denoised.cli.session import Where, run_with
from denoised.client import AsyncClient
from denoised.protocol.sampling import declared

_CHART_WIDTH, _CHART_HEIGHT = 60, 11


@dataclass(frozen=True)
class Report:
    model: str
    rows: int
    in_flight: int
    measure: Measure
    figures: list[Figures]
    chosen: Figures
    defaults: Setting  # the chosen setting, with the decoding flags that all the jobs had


def tune(
    path: Annotated[
        Path, typer.Argument(metavar="FILE", help="Prompts, in any format that batch reads.")
    ],
    options: Annotated[TuneOptions, Flags()],
    read_options: Annotated[ReadOptions, Flags()],
    prompt_options: PromptFlags,
    connection: Where,
    sampling: Sampling,
    controls: ConstraintFlags,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Compare decoding settings on your own prompts, and name the fastest that is good enough."""
    from denoised.gateway.openai.protocol import read_messages  # slow to import

    asked = [parse_setting(text) for text in options.setting or ()]
    source = Source(path, read_options)
    reader = PromptReader(
        prompt_options,
        submit_options(prompt_options, sampling) | controls.options(),
        read_messages,
        source.prompt_column,
        source.template,
        [*(read_options.keep_column or ()), options.expected_column or "expected"],
    )
    examples, rows = read_examples(source, reader, options)
    for remark in source.remarks:
        note(remark)
    if rows > len(examples):
        note(f"Using a sample of {len(examples):,} of the {rows:,} rows. See --rows.")
    answered = sum(bool(example.expected) for example in examples)
    if not answered:
        note("No row has an expected answer, so quality is agreement with the exact preset.")
    elif answered < len(examples):
        note(f"Accuracy counts only the {count(answered, 'row')} with an expected answer.")
    report = run_with(
        connection.located(), lambda client: _measure(client, examples, reader, options, asked)
    )
    if answered and report.measure == "agreement":
        message = "The exact preset got no answer right, so quality is agreement with it."
        note(f"{message} Does --match {options.match} fit these answers?", "yellow")
    if as_json:
        print(json.dumps(_as_json(report)), flush=True)
    else:
        _show(report, options.max_loss)


async def _measure(
    client: AsyncClient,
    examples: list[Example],
    reader: PromptReader,
    options: TuneOptions,
    asked: list[Setting],
) -> Report:
    status = await client.status()
    if not status.workers or (model := status.model) is None:
        raise CommandError(f"Queue {status.queue} has no workers. Start `denoised worker`.")
    runner = Runner(client, model, examples, reader, options)
    trials = await runner.plan(asked)
    for name in sorted(runner.ignored):
        note(f"{name} has no effect on this model.", "yellow")
    if len(trials) == 1:
        raise CommandError(f"Every setting is the exact one on {model.name}: nothing to tune.")
    with progress_bar() as bar:
        task = bar.add_task("jobs", total=len(trials) * len(examples))
        await runner.run(trials, lambda: bar.advance(task))
    if len(runner.setups) > 1:
        note("The workers' setups differ, which blurs the figures. See denoised status.", "yellow")
    measure, figures = compare(trials, examples, options.match)
    chosen = fastest_within(figures, options.max_loss)
    shared = {name: reader.options[name] for name in declared("decoding") if name in reader.options}
    defaults = shared | chosen.setting
    return Report(model.name, len(examples), runner.in_flight, measure, figures, chosen, defaults)


def _as_json(report: Report) -> dict[str, Any]:
    def plain(figures: Figures) -> dict[str, Any]:
        fields = vars(figures).items()
        return {name: v._asdict() if isinstance(v, Estimate) else v for name, v in fields}

    return vars(report) | {
        "figures": [plain(each) for each in report.figures],
        "chosen": report.figures.index(report.chosen),
    }


def _show(report: Report, max_loss: float) -> None:
    figures, chosen, measure = report.figures, report.chosen, report.measure
    labelled = dict(zip(ascii_letters, figures, strict=False))
    print(f"{count(report.rows, 'row')}, {report.in_flight} in flight, with 95% intervals.\n")
    titles = ["", "Tokens/s", "Tokens a pass", "Agreement, %", "Accuracy, %", "Loss, %", "Setting"]
    print_rows(titles, ([label, *_cells(each)] for label, each in labelled.items()))
    print("", *_chart(labelled, measure), "", sep="\n")
    label = ascii_letters[figures.index(chosen)]
    speed_up = chosen.tokens_per_s.value / (figures[0].tokens_per_s.value or 1)
    print(
        f"The fastest within a loss of {100 * max_loss:g}% in {measure} is {label}, "
        f"at {speed_up:.1f} times the exact speed."
    )
    if chosen is not figures[0] and chosen.tokens_per_s.low <= figures[0].tokens_per_s.high:
        print("That gain may be noise: the two speeds' intervals overlap.")
    if chosen.loss.high > max_loss:
        print(f"Its true loss may be up to {chosen.loss.high:.1%}. More rows would narrow that.")
    if chosen.is_current:
        print("The queue decodes this way already.")
    if chosen.setting:
        print(f"--defaults {shlex.quote(json.dumps(report.defaults))}")
    print(end="", flush=True)


def _cells(figures: Figures) -> list[str | None]:
    def shown(estimate: Estimate | None, digits: int, scale: int = 1) -> str | None:
        if estimate is None:
            return None
        value, low, high = (f"{scale * number:z.{digits}f}" for number in estimate)
        return value if low == high else f"{value} ({low} to {high})"

    own = [
        f"{k}={json.dumps(v)}" for k, v in figures.setting.items() if (k, v) not in EXACT.items()
    ]
    name = " ".join(own).replace('"', "") or ("exact" if figures.setting else "the queue's own")
    return [
        shown(figures.tokens_per_s, 0 if figures.tokens_per_s.value >= 100 else 1),
        shown(figures.tokens_per_pass, 2),
        *(shown(each, 1, 100) for each in (figures.agreement, figures.accuracy, figures.loss)),
        name + " (current)" * (figures.is_current and bool(figures.setting)),
    ]


def _chart(labelled: dict[str, Figures], measure: Measure) -> list[str]:
    """Quality against speed, with each setting's letter at its place."""
    points = {
        label: (each.tokens_per_s.value, getattr(each, measure).value)
        for label, each in labelled.items()
    }
    fastest = max(speed for speed, _ in points.values()) or 1
    qualities = [quality for _, quality in points.values()]
    low = min(*qualities, max(max(qualities) - 0.01, 0))
    high = max(*qualities, low + 0.01)
    cells: list[dict[int, str]] = [{} for _ in range(_CHART_HEIGHT)]
    for label, (speed, quality) in points.items():
        row = cells[round((high - quality) / (high - low) * (_CHART_HEIGHT - 1))]
        column = round(speed / fastest * (_CHART_WIDTH - 1))
        while column in row:  # side by side, so that none is hidden
            column += 1
        row[column] = label
    ticks = [f"{high:.1%}", *[""] * (_CHART_HEIGHT - 2), f"{low:.1%}"]
    lines = [
        f"{tick:>7} |" + "".join(row.get(at, " ") for at in range(max(row, default=-1) + 1))
        for tick, row in zip(ticks, cells, strict=True)
    ]
    speeds = f"{fastest:,.1f} tokens/s".rjust(_CHART_WIDTH)
    return [measure.capitalize(), *lines, f"{'+':>9}{'-' * _CHART_WIDTH}", f"{'0':>9}{speeds}"]
