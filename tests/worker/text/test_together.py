"""Controls in random combinations, from a command to its events, under every kind of decoding."""

import json
import random
import re
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import regex

from denoised.worker.config.card import TokenizerFiles
from denoised.worker.engine.core import EngineCore
from denoised.worker.grammar import matcher
from denoised.worker.text.input_processor import InputProcessor
from denoised.worker.text.output_processor import Checkpoint
from tests.support import cores, kinds, tiny_models
from tests.support.samples import HELLO, check_sums, command, tool

PATTERN = r"([a-c]{1,3}=[0-9]{2};){1,3}"
LARK = 'start: pair~1..3\npair: key "=" /[0-9]{2}/ ";"\nkey[capture]: /[a-c]{1,3}/'
ARGUMENTS = {"properties": {"x": {"enum": [1, 2]}}, "required": ["x"]}
CALL = {"tools": [tool("f", ARGUMENTS | {"additionalProperties": False})]}
CALL |= {"tool_choice": "required", "parallel_tool_calls": False}
THINKING = [*HELLO, {"role": "assistant", "content": "<think>"}]
CONTROLS = {
    "stop": [["a"], [";", "=1"], ["b=", "th", "0"]],
    "include_stop_str_in_output": [True],
    "logprobs": [0, 2],
    "prompt_logprobs": [1],
    "min_tokens": [2, 7],
    "max_thinking_tokens": [0, 3, 9],
    "max_repetition_run": [2],
    "max_nfe": [6],
    "time_limit_ms": [1],
    "temperature": [0.0, 3.0],
    "accept_threshold": [0.0, 0.1],
    "max_denoising_steps": [1, 2],
    "repetition_penalty": [1.5],
    "skip_special_tokens": [True],
    "ignore_eos": [True],
}


@cache
def worker_of(model):
    """With few pages, and with the markers and the template of Hermes."""
    options = {"kv_tokens": 1024, "max_step_tokens": 256, "max_model_len": 128}
    if model == "llama":
        with tempfile.TemporaryDirectory() as folder:
            core = cores.load(tiny_models.build_chat_model(Path(folder), tools="hermes"), **options)
    else:
        core = kinds.core_of(model, **options)
    card, spec = core.card, core.card.tokenizer.json
    if model != "llama":
        reserved = card.mask_id, *card.end_ids, *card.decoding.edit_ids
        spare = [n for n in range(card.vocab_size) if n not in reserved]
        for token, marker in zip(spare[-4:], tiny_models.MARKERS["hermes"][0], strict=True):
            spec = spec.replace(f'"<|{token}|>"', json.dumps(marker))
    template = "{# <think> <tool_call> enable_thinking #}{{ messages[-1].content }}"
    card = replace(card, tokenizer=TokenizerFiles(spec, template, {}))
    return EngineCore(card, core.scheduler, core.executor), InputProcessor(card, "w")


class Run:
    """One job, which may lose its worker or be aborted at a given step."""

    def __init__(self, rng, key, kind):
        self.core, self.inputs = worker_of(kinds.KINDS[kind][0])
        names = rng.sample(sorted(CONTROLS), 6)
        self.params = kinds.KINDS[kind][1] | {name: rng.choice(CONTROLS[name]) for name in names}
        self.params |= {"seed": rng.randrange(99), "max_tokens": rng.choice([7, 12, 60])}
        if kind == "canvas":
            self.params.pop("prompt_logprobs", None)
        elif "prompt_logprobs" in names and "min_tokens" not in names and rng.random() < 0.3:
            self.params["max_tokens"] = 0
        self.bound = rng.choice([None, "regex", "grammar", "call"])
        if self.bound in ("regex", "grammar"):
            text = PATTERN if self.bound == "regex" else LARK
            self.params["structured_outputs"] = {self.bound: text}
        self.thinks = rng.random() < 0.5
        source = (CALL if self.bound == "call" else {}) | {"continue_final_message": self.thinks}
        mode = {"stream_mode": rng.choice(["block_append", "denoise"]), "with_deltas": True}
        messages = THINKING if self.thinks else HELLO
        self.command = command(messages, params=self.params, source=source, stream=True, **mode)
        self.key, self.events = key, []
        self.moves_at, self.aborts_at = rng.randrange(12), rng.randrange(150)
        self.open(None)

    def open(self, resume):
        deltas = [event for event in self.events if event.type == "delta"]
        job = {"key": self.key, "arrived_s": 0.0, "resume": resume, "published": deltas}
        self.processor = self.inputs.open(self.command, **job)
        self.events += self.processor.opening()
        self.core.add(self.processor.request)

    def meddle(self, step):
        if step == self.moves_at:
            stored = self.processor.checkpoint().model_dump_json()
            self.core.drop(self.key)
            self.open(Checkpoint.model_validate_json(stored) if self.events else None)
        elif step == self.aborts_at:
            self.core.abort(self.key)

    def check(self):
        params, opening, reply = self.params, self.events[0], self.events[-1]
        assert reply.type == "reply", reply
        check_sums(self.events)
        count, reason = len(reply.token_ids), reply.finish_reason
        assert count <= params["max_tokens"]
        assert count == params["max_tokens"] or reason != "max_new_tokens_reached"
        if reason in ("eos_token_generated", "stop_sequence_matched"):
            assert count >= params.get("min_tokens", 0)
        if "logprobs" in params:
            assert [d.id for d in reply.logprobs if d.logprob <= 0] == reply.token_ids
        if "prompt_logprobs" in params and reason != "aborted":
            assert len(opening.prompt_logprobs) == opening.usage.prompt_tokens
        if "stop" in params and not params.keys() & {"min_tokens", "include_stop_str_in_output"}:
            content = reply.chat.content or ""
            if params.get("skip_special_tokens"):  # an unfinished call keeps its marker there alone
                content = content.replace("<tool_call>", "")
            assert not any(stop in content for stop in params["stop"])
        if self.thinks and "max_thinking_tokens" in params:
            # A character is finished first.
            assert reply.usage.reasoning_tokens <= params["max_thinking_tokens"] + 3
        self.check_answer(reply, whole=reason in ("grammar_completed", "eos_token_generated"))

    def check_answer(self, reply, whole):
        content = reply.chat.content or ""
        if self.bound == "call" and whole:
            (call,) = reply.chat.tool_calls
            assert json.loads(call.arguments) in ({"x": 1}, {"x": 2}) and not content
        elif self.bound in ("regex", "grammar"):
            cut_marker = reply.stop_sequence and "<think>".startswith(content)
            assert cut_marker or regex.fullmatch(PATTERN, content, partial=not whole)
        if self.bound == "grammar":
            thought, closed, answer = kinds.decode(self.core, reply.token_ids).partition("</think>")
            if not (closed or self.thinks or thought.startswith("<think>")):
                answer = thought
            keys = re.findall("([a-c]+)(=?)", answer)
            signed = [key for key, sign in keys if sign]
            # A key that can grow no more may be captured before its sign is written.
            possible = [*(signed[-1:] or [None]), *(key for key, _ in keys[-1:] if len(key) == 3)]
            assert (reply.captures or {}).get("key") in possible


def check_together(kind, seed, jobs):
    rng = random.Random(f"{kind} {seed}")
    runs = {str(key): Run(rng, str(key), kind) for key in range(jobs)}
    core, running, step = runs["0"].core, dict(runs), 0
    while running:
        for run in running.values():
            run.meddle(step)
        step += 1
        for update in core.step().updates:
            if run := running.get(update.key):
                run.events += run.processor.apply(update)
                if run.events and run.events[-1].type in ("reply", "error"):
                    core.drop(running.pop(update.key).key)
    assert not core.busy
    for run in runs.values():
        try:
            run.check()
        except AssertionError as error:
            error.add_note(f"{run.bound}, {run.thinks=}, {run.params}, {run.events[-1]}")
            raise


@pytest.mark.parametrize("kind", ["full", "multi-block", "canvas", "draft"])
def test_every_promise_holds_beside_every_other(kind):
    check_together(kind, seed=0, jobs=12)


@pytest.mark.slow
@pytest.mark.parametrize("kind", kinds.KINDS)
def test_they_hold_in_more_combinations_and_while_masks_are_slow(kind, monkeypatch):
    check_together(kind, seed=1, jobs=24)
    monkeypatch.setattr(matcher, "_SLICE_S", -1)
    check_together(kind, seed=2, jobs=24)
