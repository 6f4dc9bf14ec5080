"""Nemotron and DFlash. Wrong drafts still give right text, so the rounds are compared too."""

import json
import shutil
from functools import cache
from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save_file

from denoised.worker.engine.forward_batch import build_batch
from denoised.worker.engine.profile_run import dummy_sequence
from denoised.worker.models.drafter import Drafter
from denoised.worker.sampling.step import Candidates, Span, StepInput
from tests.support import cores, golden, kinds, loops
from tests.support.folders import change_tensors, copy_of

NEMOTRON, DFLASH = golden.GOLDEN / "nemotron", golden.GOLDEN / "dflash"
CRAMPED = {"kv_tokens": 160, "max_step_tokens": 24}
CONTROLS = [
    {"temperature": 0},
    {"temperature": 0.7, "top_p": 0.9, "seed": 1},
    {"temperature": 1.0, "top_k": 5, "min_p": 0.05, "seed": 2},
    {"temperature": 0.5, "repetition_penalty": 1.4, "presence_penalty": 0.7, "seed": 3},
    {"temperature": 0, "logit_bias": {"75": -100, "23": 3}, "min_tokens": 30},
    {"temperature": 0, "grammar": "start: <[0-121]>+"},
    {"temperature": 0.8, "grammar": r'start: (/[^a-k ]{6,12}/ " and ")+', "seed": 4},
    {"temperature": 0, "grammar": "start: a\na[temperature=0.9]: /.{20}/", "seed": 5},
]


@cache
def core_of(model, **options):
    return cores.load(**golden.options(model), **options)


@pytest.fixture(scope="module")
def without_adapter(tmp_path_factory):
    return cores.load(copy_of("nemotron", tmp_path_factory.mktemp("nemotron")), always_draft=True)


def check_rounds(core, cases):
    """Run the cases in one batch, and read each round from the job's snapshots."""
    cases = [case for case in cases if case.rounds]
    for key, case in enumerate(cases):
        core.add(cores.request(core, key, case.prompt, **case.params))
    snapshots = [[] for _ in cases]
    while core.busy:
        for update in core.step().updates:
            snapshots[int(update.key)].append(update)
    for case, updates in zip(cases, snapshots, strict=True):
        assert [token for update in updates for token in update.tokens] == case.tokens
        assert updates[-1].nfe <= case.passes
        length, final = case.params["max_tokens"], 1
        verified = [n for n, update in enumerate(updates) if update.tokens or update.ending][1:]
        for expected in case.rounds:
            if final >= length:  # the reference runs one needless round
                break
            drafted, after = updates[verified[0] - 1], updates[verified.pop(0)]
            room = length - final - 1
            assert drafted.canvas[final:] == expected["draft"][:room], case.name
            final += min(expected["accepted"], room) + 1
            assert after.final_count == final, case.name
        assert not verified


@pytest.mark.parametrize("model", ["dflash", "nemotron"])
def test_each_round_has_the_references_draft_and_accepted_length(model):
    core, cases = core_of(model, always_draft=True), golden.cases(model)
    check_rounds(core, cases)
    for case in cases:
        check_rounds(core, [case])


def test_nemotron_drafts_without_an_adapter_too(without_adapter):
    cases = golden.cases("nemotron", drafting_adapter=False)
    assert sum(bool(case.rounds) for case in cases) == 4
    check_rounds(without_adapter, cases)


def logits_of(core, start, ids, ends, drafts_with=None):
    """One pass, on the same pages at each call."""
    seq, rows = dummy_sequence(core.card, 64, 0), range(len(ids))
    span, candidates = Span(start, ids, ends), Candidates(rows, rows, 0)
    seq.step_input = StepInput([span], span.stop, [candidates], drafts_with)
    return core.executor.submit(build_batch([seq], core.card.vocab_size)).logits


def test_the_drafting_adapter_applies_to_the_block_alone():
    core, data = (
        cores.load(**golden.options("nemotron")),
        load_file(NEMOTRON / "logits.safetensors"),
    )
    ids = data["input_ids_2"].tolist()
    start = len(ids) - 8
    causal = logits_of(core, 0, ids[:start], range(1, start + 1))
    block = logits_of(core, start, ids[start:], [len(ids)] * 8, "adapter")
    assert (torch.cat([causal, block]) - data["logits_2"]).abs().max() < 1e-3


@pytest.mark.parametrize("reference_kernels", [False, True])
def test_the_drafters_features_and_logits_match(reference_kernels, monkeypatch):
    core = cores.load(**golden.options("dflash"), reference_kernels=reference_kernels)
    data, features, store = load_file(DFLASH / "logits.safetensors"), [], Drafter.store_context
    monkeypatch.setattr(Drafter, "store_context", lambda *a: features.append(a[1]) or store(*a))
    for probe in (0, 1):
        ids, block = data[f"input_ids_{probe}"].tolist(), data[f"block_ids_{probe}"].tolist()
        target = logits_of(core, 0, ids, range(1, len(ids) + 1))
        drafts = logits_of(core, len(ids), block, [len(ids) + len(block)] * len(block), "drafter")
        found = {"logits": target, "features": features[-1], "draft_logits": drafts[1:]}
        for name, tensor in found.items():
            assert (tensor - data[f"{name}_{probe}"]).abs().max() < 1e-3, name


def plain_and_drafted(model, **options):
    """A core and parameters that decode without a network's drafts, and a core that has them."""
    drafted = kinds.core_of(model, **options)
    if model == "nemotron":
        return drafted, {"decoding_mode": "autoregressive"}, drafted
    return kinds.with_tokenizer(cores.load(DFLASH / "target", **options)), {}, drafted


@pytest.mark.parametrize("model", ["dflash", "nemotron"])
@pytest.mark.parametrize("options", [{}, pytest.param(CRAMPED, marks=pytest.mark.slow)], ids=str)
def test_drafts_change_no_token_or_score_under_any_control(model, options):
    plain, mode, drafted = plain_and_drafted(model, **options)
    prompts = [case.prompt for case in golden.cases(model)[:2]]
    common = {"max_tokens": 32, "logprobs": 1, "prompt_logprobs": 0}
    jobs = [(prompt, common | controls) for prompt, controls in product(prompts, CONTROLS)]
    expected = cores.run(plain, [(prompt, params | mode) for prompt, params in jobs])
    outcomes = cores.run(drafted, jobs)
    for got, wanted in zip(outcomes, expected, strict=True):
        assert (got.tokens, got.reason) == (wanted.tokens, wanted.reason) and got.tokens
        ours, theirs = ([s.logprob for s in o.scores + o.prompt_scores[1:]] for o in (got, wanted))
        assert ours == pytest.approx(theirs, abs=1e-3)
    assert outcomes[0].nfe < 0.7 * expected[0].nfe
    assert outcomes[5].nfe == outcomes[0].nfe  # a grammar that allows the text costs no pass


@pytest.mark.parametrize("model", ["dflash", "nemotron"])
def test_a_sampled_job_resumed_anywhere_ends_the_same(model):
    plain, mode, drafted = plain_and_drafted(model)
    prompt, params = golden.cases(model)[0].prompt, {"seed": 5, "max_tokens": 20, "min_tokens": 20}
    whole = cores.run_one(plain, prompt, **params, **mode).tokens
    outcomes = cores.run(drafted, [(prompt, params | {"final": whole[:cut]}) for cut in range(20)])
    assert [outcome.tokens for outcome in outcomes] == [whole[cut:] for cut in range(20)]


def test_a_shared_prefix_brings_the_drafters_context_with_it():
    core, case = (
        cores.load(**golden.options("dflash"), always_draft=True),
        golden.cases("dflash")[1],
    )
    assert cores.run_one(core, case.prompt, **case.params).cached_tokens == 0
    check_rounds(core, [case])
    assert cores.run_one(core, case.prompt, **case.params).cached_tokens == 32


def test_jobs_of_all_three_modes_share_each_pass_and_a_prefix():
    core, (prompt,) = core_of("nemotron", always_draft=True), loops.prompts(40)
    modes = ("speculative", "diffusion", "autoregressive")
    jobs = [(prompt, {"decoding_mode": mode, "max_tokens": 24, "min_tokens": 24}) for mode in modes]
    alone = [cores.run(core, [job])[0] for job in jobs]
    assert [outcome.cached_tokens for outcome in alone] == [0, 32, 32]
    assert alone[0].tokens == alone[2].tokens and alone[2].nfe == 24
    for key, (_, params) in enumerate(jobs):
        core.add(cores.request(core, key, prompt, **params))
    outcomes, sizes = {}, []
    while core.busy:
        sizes.append(cores.step(core, outcomes).jobs)
    assert [outcomes[str(key)].tokens for key in range(3)] == [each.tokens for each in alone]
    assert len(sizes) == max(each.nfe for each in alone) and sizes[:6] == [3] * 6


def test_max_denoising_steps_bounds_a_seeded_blocks_passes():
    params = {"decoding_mode": "diffusion", "accept_threshold": 1, "max_denoising_steps": 3}
    outcome = cores.run_one(core_of("nemotron"), [5, 6], max_tokens=16, min_tokens=16, **params)
    assert outcome.nfe == 2 * (1 + 3)
    assert [canvas.count(126) for canvas in outcome.canvases[:4]] == [7, 4, 2, 0]


@pytest.mark.parametrize(
    ("model", "params"),
    [("dflash", {}), ("nemotron", {}), ("nemotron", {"decoding_mode": "diffusion"})],
)
@pytest.mark.parametrize("block_size", [1, 7, 2**62])
def test_a_job_fills_the_whole_context_at_any_block_size(model, params, block_size):
    core = core_of(model, kv_tokens=32, always_draft=True)
    params = params | {"block_size": block_size, "ignore_eos": True, "max_tokens": 99}
    outcome = cores.run_one(core, loops.prompts(9)[0], **params)
    assert (len(outcome.tokens), outcome.reason) == (23, "max_model_len_reached")


def save_adapter(folder, module, sizes):
    folder.mkdir()
    generator = torch.Generator().manual_seed(0)
    down, up = (torch.randn(shape, generator=generator) / 8 for shape in sizes)
    tensors = {f"base_model.model.{module}.lora_{h}.weight": t for h, t in (("A", down), ("B", up))}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return up @ down


@pytest.mark.parametrize(
    ("model", "prefix", "hidden"), [("dflash", "model", 32), ("nemotron", "encoder", 48)]
)
def test_a_jobs_adapter_acts_as_if_merged_in_drafts_and_text(model, prefix, hidden, tmp_path):
    module, options = f"{prefix}.layers.0.self_attn.o_proj", golden.options(model)
    change = save_adapter(tmp_path / "a", module, [(2, 64), (hidden, 2)])
    merged = shutil.copytree(options["model"], tmp_path / "merged")
    weight = load_file(merged / "model.safetensors")[f"{module}.weight"]
    change_tensors(merged, {f"{module}.weight": weight + change})
    prompt, params = golden.cases(model)[0].prompt, {"temperature": 0, "max_tokens": 40}
    core = cores.load(**options, lora=[f"a={tmp_path / 'a'}"], always_draft=True)
    assert list(core.card.adapters) == ["a"]
    adapted, base = cores.run(core, [(prompt, params | {"adapter_id": a}) for a in ("a", None)])
    peers = cores.load(**options | {"model": merged}, always_draft=True), core
    expected = [cores.run_one(peer, prompt, **params).canvases for peer in peers]
    assert [adapted.canvases, base.canvases] == expected and expected[0] != expected[1]


def test_a_drafter_that_gives_nan_harms_no_job(tmp_path):
    drafter = shutil.copytree(DFLASH / "drafter", tmp_path / "drafter")
    change_tensors(drafter, {"norm.weight": torch.full((32,), torch.nan)})
    core = kinds.with_tokenizer(cores.load(DFLASH / "target", drafter=str(drafter)))
    case = golden.cases("dflash")[0]
    jobs = [(case.prompt, case.params | {"grammar": g}) for g in (None, "start: /.*/")]
    expected = cores.run(kinds.core_of("dflash"), jobs)
    assert [o.tokens for o in cores.run(core, jobs)] == [o.tokens for o in expected]


@pytest.mark.parametrize("model", ["dflash", "nemotron"])
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_drafts_are_still_accepted_when_quantized(model, quantize):
    core, cases = core_of(model, quantize=quantize, always_draft=True), golden.cases(model)
    outcomes = cores.run(core, [(case.prompt, case.params) for case in cases if case.rounds])
    assert sum(len(o.tokens) for o in outcomes) > 1.5 * sum(o.nfe for o in outcomes)
