"""LLaDA2.2 beyond its golden cases: windows of experts in a shared engine, and tokens that move."""

import random
import re
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from denoised.worker.errors import JobError
from denoised.worker.models.architecture import Mixture
from denoised.worker.models.layer import route_sigmoid
from denoised.worker.strategies import insert_delete
from tests.support import cores, golden, kinds
from tests.support.folders import card_of, change_tensors, copy_of, refusal, write
from tests.worker.engine.test_static_path import with_replays
from tests.worker.grammar.test_grammars import grammar_of

FAMILY = "llada2_2"
END, DELETE, SPLIT, MASK = 123, 124, 125, 126
STEM = random.Random(0).choices(range(6, 120), k=100)
QUICK = {"temperature": 0, "max_denoising_steps": 3, "max_edit_steps": 2, "ignore_eos": True}


@cache
def core_of():
    return kinds.core_of(FAMILY)


@pytest.mark.parametrize("rows", [5, 24, 27])
def test_a_row_takes_its_best_experts_among_those_of_most_worth_in_its_window(rows):
    generator = torch.Generator().manual_seed(rows)
    logits, bias = torch.randn(rows + 1, 16, generator=generator).split([rows, 1])
    chosen, _ = route_sigmoid(logits, bias[0] / 9, Mixture(16, 3, 1, capacity=5, window=8))
    ranks = (logits.sigmoid() + bias / 9).tolist()
    for row, own in enumerate(ranks):
        window = ranks[row - row % 8 :][:8]
        worth = [max(each[expert] for each in window) for expert in range(16)]
        opened = sorted(range(16), key=worth.__getitem__)[-5:]
        assert set(chosen[row].tolist()) == set(sorted(opened, key=own.__getitem__)[-3:])


@pytest.mark.parametrize("window", [24, 32])  # a page has 16 positions, and a graph may have 8 rows
def test_windows_hold_under_chunks_preemption_shared_prefixes_and_padding(window, tmp_path):
    folder = copy_of(FAMILY, tmp_path, block_size=window)
    lengths = (100, 90, 70, 50, 33, 20, 3)
    jobs = [([*STEM[:n], n], QUICK | {"max_tokens": 30}) for n in lengths]
    plain = cores.load(folder, reference_kernels=True)
    wanted = [cores.run_one(plain, ids, **own, cache_mode="none").tokens for ids, own in jobs]

    cramped = cores.load(folder, max_step_tokens=40, kv_tokens=192)
    assert [outcome.tokens for outcome in cores.run(cramped, jobs)] == wanted

    padded = cores.load(folder)
    assert with_replays(padded) is None
    shared = cores.run(padded, jobs)
    assert [outcome.tokens for outcome in shared] == wanted
    assert shared[2].cached_tokens == (48 if window == 24 else 64)
    # With a prefix's last page evicted, the cache ends inside a window.
    padded.scheduler.pool.uncache(pages := [reused_page(padded, jobs[2], 2 if window == 24 else 3)])
    padded.scheduler.pool.free(pages)
    (again,) = cores.run(padded, jobs[2:3])
    assert (again.tokens, again.cached_tokens) == (wanted[2], 0 if window == 24 else 32)


def reused_page(core, job, index):
    core.add(cores.request(core, "probe", job[0], **job[1]))
    block_hash = core.scheduler.sequences["probe"].block_hashes()[index]
    core.drop("probe")
    return core.scheduler.pool.reuse(block_hash)


def test_a_block_that_would_split_a_window_is_refused():
    with pytest.raises(JobError, match="block_size 12 is not a multiple of 8") as caught:
        cores.run_one(core_of(), STEM[:5], block_size=12)
    assert (caught.value.code, caught.value.param) == ("invalid_request", "block_size")
    assert "multiple of 8" in refusal(**golden.options(FAMILY), defaults={"block_size": 4})


def test_its_config_tells_it_from_its_relatives_whatever_its_name(tmp_path):
    folder = copy_of(FAMILY, tmp_path / "LLaDA2.1-mini")
    assert card_of(folder).family == FAMILY
    assert "expert_capacity" in refusal(folder, family="llada2_1")
    assert "156930" in refusal(copy_of(FAMILY, folder, delete_token_id=None))
    assert "expert_capacity = 3" in refusal(copy_of(FAMILY, folder, expert_capacity=3))


def test_an_adapter_gives_the_tokens_of_its_merged_weights_beside_jobs_without_it(tmp_path):
    base, merged, adapter = (tmp_path / name for name in ("base", "merged", "adapter"))
    weights = load_file(copy_of(FAMILY, base) / "model.safetensors")
    generator, pairs, sums = torch.Generator().manual_seed(0), {}, {}
    for name in ("1.attention.dense", "2.mlp.shared_experts.down_proj"):
        weight = weights[f"model.layers.{name}.weight"]
        a, b = (torch.randn(2, size, generator=generator) / 4 for size in weight.shape[::-1])
        prefix = f"base_model.model.model.layers.{name}"
        pairs |= {f"{prefix}.lora_A.weight": a, f"{prefix}.lora_B.weight": b.T.contiguous()}
        sums[f"model.layers.{name}.weight"] = weight + b.T @ a
    change_tensors(copy_of(FAMILY, merged), sums)
    adapter.mkdir()
    save_file(pairs, adapter / "adapter_model.safetensors")
    write(adapter / "adapter_config.json", {"peft_type": "LORA", "r": 2, "lora_alpha": 2})

    case = golden.cases(FAMILY)[0]
    jobs = [(case.prompt, case.params | {"adapter_id": name}) for name in ("a", None)]
    adapted, plain = cores.run(cores.load(base, lora=[f"a={adapter}"]), jobs)
    assert adapted.tokens == cores.run_one(cores.load(merged), case.prompt, **case.params).tokens
    assert adapted.tokens != plain.tokens == case.tokens


def script(monkeypatch, answer):
    """Make the model sure of `answer(block)`, which gives a token for each position of a block."""

    def logits(batch, rows):
        wanted = torch.tensor(answer(batch.tokens[-8:].tolist()))[batch.positions[rows] % 8]
        return torch.zeros(len(rows), 128).scatter(1, wanted[:, None], 20.0)

    monkeypatch.setattr(core_of().executor.runner.model, "logits", logits)


def test_a_delete_cannot_move_an_end_token_before_min_tokens(monkeypatch):
    def answer(block):
        if block[0] == MASK:
            return [10, 11, 12, END, END, END, END, END]
        return [DELETE, *block[1:]] if block[0] == 10 else [11, 12, 13, END, END, END, END, END]

    script(monkeypatch, answer)
    outcome = cores.run_one(core_of(), STEM[:8], temperature=0, min_tokens=3)
    assert [11, 12, MASK, END, END, END, END, MASK] in outcome.canvases
    assert outcome.tokens == [11, 12, 13]


def test_a_grammar_leaves_the_model_its_own_edits(monkeypatch):
    wrong, right = (kinds.encode(core_of(), text) for text in ("9x876543", "9876543210"))
    script(monkeypatch, lambda b: wrong if b[0] == MASK else mend(b))

    def mend(block):
        return [block[0], DELETE, *block[2:]] if block == wrong else right[:8]

    params = {"temperature": 0, "max_tokens": 8}
    free = cores.run_one(core_of(), STEM[:8], **params)
    guided = cores.run_one(core_of(), STEM[:8], grammar=grammar_of(regex="[0-9]+"), **params)
    assert guided.tokens == free.tokens == right[:8]
    assert guided.canvases == free.canvases


@pytest.mark.parametrize("token", [DELETE, SPLIT])
@pytest.mark.parametrize("edit_steps", [0, 2, 100])
def test_a_model_that_only_edits_still_ends_with_ordinary_tokens(token, edit_steps, monkeypatch):
    monkeypatch.setattr(insert_delete, "_LAST_STEP", 11)
    params = {"logit_bias": {str(token): 100}, "max_edit_steps": edit_steps, "max_tokens": 8}
    params |= {"min_tokens": 8, "seed": 0}
    jobs = [(STEM[:8], params | {"grammar": each}) for each in (None, grammar_of(regex="[a-f]+"))]
    free, guided = cores.run(core_of(), jobs)
    assert len(free.tokens) == 8 and free.nfe <= 12
    assert re.fullmatch("[a-f]+", kinds.decode(core_of(), guided.tokens))
    assert guided.nfe <= 12 + 8
    seen = {token for canvas in free.canvases + guided.canvases for token in canvas}
    assert seen.isdisjoint({DELETE, SPLIT}) and MASK not in free.tokens


def test_a_decided_token_is_never_replaced_by_a_drawn_one(monkeypatch):
    script(monkeypatch, lambda block: [10] * 8)
    params = {"temperature": 1e3, "seed": 1, "max_denoising_steps": 1, "max_tokens": 8}
    params |= {"logit_bias": dict.fromkeys(map(str, (END, DELETE, SPLIT)), -100), "top_k": 50}
    outcome = cores.run_one(core_of(), STEM[:8], **params)
    assert len(set(outcome.canvases[0])) > 4 and outcome.tokens == [10] * 8
