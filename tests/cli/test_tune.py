"""`tune`, against a real Redis and a worker, with `Engine` for the outputs that it must see."""

import json
import math
import random
import re
import shlex
from functools import cache

import pytest

from denoised.batch.rows import Row
from denoised.batch.tune.examples import Example
from denoised.batch.tune.figures import Estimate, Figures, overlap, paired_loss, rate, share
from denoised.batch.tune.trials import usual_settings
from denoised.cli.tune import Report, _show
from denoised.worker import Engine
from tests.support.workers import Fleet

QUEUE = "cli-tune"
PROMPTS = ["The sky", "A queue holds", "Why is it", "Once upon a", "Name a city", "Go on"]
FLAGS = ("--raw", "--max-tokens", 8, "--block-size", 4, "--ignore-eos")
HASTY = {"accept_threshold": 0}


@pytest.fixture(scope="module", autouse=True)
def worker(redis_url, masked_model, tmp_path_factory):
    with Fleet(redis_url, QUEUE, tmp_path_factory.mktemp("tune")) as fleet:
        yield fleet.start(masked_model, dtype="float32")


@cache
def replies(model, **setting):
    params = {"max_tokens": 8, "block_size": 4, "ignore_eos": True, "preset": "reference"}
    return Engine(model, dtype="float32", device="cpu").generate(PROMPTS, **params | setting)


def tune(here, text, *flags, name="rows.jsonl"):
    if not isinstance(text, str):
        text = "".join(json.dumps(row) + "\n" for row in text)
    (here.folder / name).write_text(text)
    return here.run("tune", name, "--queue", QUEUE, *flags)


def test_the_figures_are_those_of_the_models_outputs_and_no_job_is_left(here, bare, masked_model):
    exact, hasty = replies(masked_model), replies(masked_model, **HASTY)
    assert all(a.text != b.text for a, b in zip(exact, hasty, strict=True))
    answers = [*(reply.text for reply in exact[:3]), hasty[3].text, "neither", None]
    rows = [{"prompt": p, "Expected": a} for p, a in zip(PROMPTS, answers, strict=True)]
    done = tune(here, rows, *FLAGS, "--setting", json.dumps(HASTY), "--json", "--max-loss", 0.39)
    assert "only the 5 rows" in done.stderr
    report = json.loads(done.stdout)
    first, second, own = report["figures"]
    assert (own["setting"], own["is_current"], report["measure"]) == ({}, True, "accuracy")
    names = "tokens_per_pass", "accuracy", "loss"
    assert [first[name]["value"] for name in names] == [1, 0.6, 0]
    assert [second[name]["value"] for name in names] == [4, 0.2, 0.4]
    shares = [overlap(a.token_ids, b.token_ids) for a, b in zip(exact, hasty, strict=True)]
    assert second["agreement"]["value"] == pytest.approx(sum(shares) / 6)
    within = [each for each in report["figures"] if each["loss"]["value"] <= 0.39]
    fastest = max(within, key=lambda each: each["tokens_per_s"]["value"])
    assert report["defaults"] == {"block_size": 4} | fastest["setting"] and second not in within
    assert not list(bare.scan_iter(f"denoised:{{{QUEUE}}}:reply:*"))


def test_it_tries_thresholds_caches_and_windows_and_prints_defaults_that_load(here, masked_model):
    flags = "--raw", "--max-tokens", 66, "--max-nfe", 2, "--max-loss", 1
    done = tune(here, "\n".join(PROMPTS), *flags, "--rows", 2, name="rows.txt")
    assert "a sample of 2 of the 6 rows" in done.stderr
    table, _, chart = done.stdout.partition("\nAgreement\n")
    assert "accept_threshold=0.9 cache_mode=dual (current)" in table
    assert "accept_threshold=0.7 cache_mode=dual suffix_window=32" in table
    drawn = re.findall("[a-z]", "".join(re.findall(r"\|.*", chart)))
    assert sorted(drawn) == re.findall("^([a-z])  ", table, re.MULTILINE) and len(drawn) == 17
    flag, defaults = shlex.split(done.stdout.splitlines()[-1])
    assert flag == "--defaults"
    assert Engine(masked_model, defaults=json.loads(defaults)).card.operator_params.preset


@pytest.mark.parametrize(
    ("lowest", "picked", "warns"), [(9, 1, True), (13, 1, False), (9, 0, False)]
)
def test_a_gain_within_the_noise_is_called_so(capsys, lowest, picked, warns):
    one, zero = Estimate(1, 1, 1), Estimate(0, 0, 0)
    speeds = Estimate(10, 8, 12), Estimate(15, lowest, 20)
    figures = [Figures(HASTY, False, speed, one, one, None, zero) for speed in speeds]
    _show(Report("model", 2, 1, "agreement", figures, figures[picked], HASTY), 0.02)
    assert ("may be noise" in capsys.readouterr().out) == warns


def test_answers_that_nothing_matches_do_not_make_every_setting_look_free(here):
    rows = "prompt;expected\n" + "".join(f"{prompt};Paris\n" for prompt in PROMPTS[:2])
    done = tune(here, rows, *FLAGS, "--setting", json.dumps(HASTY), "--json", name="rows.csv")
    assert "got no answer right" in done.stderr
    report = json.loads(done.stdout)
    assert report["measure"] == "agreement" and report["figures"][1]["loss"]["value"] > 0


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        ({"text": "x"}, (), "Line 2: It has no prompt"),
        ({"prompt": "x", "sampling_params": HASTY}, (), "Line 2 sets accept_threshold"),
        ({"prompt": "x", "expected": "1,5"}, ("--match", "number"), "Line 2 expects '1,5'"),
        ({"prompt": "x", "expected": 1, "EXPECTED": 2}, (), "Line 2 has both"),
        ({"prompt": "x"}, ("--expected-column", "answer"), "No row has a value under 'answer'"),
        ({"prompt": "x"}, ("--cache-mode", "dual"), "--cache-mode is what tune varies"),
        ({"prompt": "x"}, ("--setting", "[]"), "should be a JSON object"),
        ({"prompt": "x"}, ("--setting", '{"threshold": 1}'), "Use accept_threshold"),
        ({"prompt": "x"}, ("--setting", '{"accept_threshold": 2}'), "less than or equal to 1"),
        ({"prompt": "x"}, ("--queue", "nobody"), "has no workers"),
        ({"prompt": "x " * 9000}, ("--setting", "{}", *FLAGS), "Line 2: The text"),
    ],
)
def test_bad_input_names_its_cause(row, flags, message, here):
    done = tune(here, [{"prompt": "Fine"}, row], *flags)
    assert done.returncode in (1, 2) and message in done.stderr and not done.stdout


def test_a_causal_model_has_nothing_to_try_and_a_block_model_no_approximate_cache():
    assert not list(usual_settings({"temperature": 0}, 512))
    tried = usual_settings({"accept_threshold": 0.9, "cache_mode": "prefix"}, 512)
    assert {name for setting in tried for name in setting} == {"accept_threshold"}


@pytest.mark.parametrize(
    ("match", "expected", "right", "wrong"),
    [
        ("exact", "Café  au lait", " cafe\u0301 au\nlait ", "Café au lait."),
        ("contains", "C++", "It is c++, I think", "ABC++"),
        ("contains", "4", "It is 4.", "It is 42."),
        ("number", "1,200", "3 x 400 = $1200.00.", "1200, or 3"),
        ("number", "-3", "It is \u22123", "pages 1-3"),
    ],
)
def test_matching(match, expected, right, wrong):
    example = Example(Row(1), ("7", expected))
    assert example.is_right(right, match) and not example.is_right(wrong, match)


def test_overlap_forgives_a_shift():
    assert (overlap([1, 2, 3, 4], [9, 1, 2, 3]), overlap([], []), overlap([1], [])) == (0.75, 1, 0)


def test_wilsons_interval_ends_where_the_score_test_rejects():
    value, *ends = share([1] * 81 + [0] * 182)
    scores = [(value - end) / math.sqrt(end * (1 - end) / 263) for end in ends]
    assert scores == pytest.approx([1.96, -1.96])


def test_the_other_intervals_hold_the_true_value_about_19_times_in_20():
    draw, held = random.Random(0), [0, 0]
    kinds = [(True, True), (True, False), (False, True), (False, False)]
    for _ in range(1000):
        exact, own = zip(*draw.choices(kinds, [0.4, 0.15, 0.05, 0.4], k=100), strict=True)
        loss = paired_loss(exact, own)
        speed = rate([100] * 5, [draw.gauss(2, 0.2) for _ in range(5)])
        held[0] += loss.low <= 0.1 <= loss.high
        held[1] += speed.low <= 50 <= speed.high
    assert all(math.isclose(each, 950, abs_tol=25) for each in held), held
