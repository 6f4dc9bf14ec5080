"""`suffix_window`, against transformers given the same tokens at their own positions."""

import json

import pytest
import torch
import transformers as hf
from safetensors.torch import save_file

from benchmarks import as_llada
from tests.support import cores, golden, oracles
from tests.worker.engine.test_static_path import with_replays

PAD = 1  # RoBERTa gives it no position, so it is banned
MASK, PROMPT, SUFFIX = 4, list(range(10, 21)), [30, 31, 32]
JOB = {"temperature": 0, "max_tokens": 30, "block_size": 4, "ignore_eos": True}
JOB |= {"accept_threshold": 1}


def llada(folder):
    torch.manual_seed(0)
    config = hf.LlamaConfig(**oracles.DECODER | {"initializer_range": 0.3})
    config.is_causal = False
    model = hf.LlamaForCausalLM(config).eval()
    (folder / "config.json").write_text(json.dumps(as_llada.config(config, MASK)))
    tensors = {as_llada.tensor_name(name): t.clone() for name, t in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")
    return model, 0


def roberta(folder):
    torch.manual_seed(0)
    config = hf.RobertaConfig(**oracles.DECODER | {"initializer_range": 0.3, "pad_token_id": PAD})
    return oracles.saved(hf.RobertaForMaskedLM(config), folder), 2


@torch.inference_mode()
def plain_loop(model, first_position, window):
    ids, end = torch.tensor([*PROMPT, *[MASK] * 30, *SUFFIX]), len(PROMPT) + 30
    for start in range(len(PROMPT), end, 4):
        fed = torch.tensor([n for n in range(len(ids)) if n < start + 4 + window or n >= end - 1])
        while masks := [n for n in range(start, min(start + 4, end)) if ids[n] == MASK]:
            everything = torch.ones(1, len(fed))  # or a jump in positions starts a new sequence
            logits = model(ids[None, fed], everything, position_ids=fed[None] + first_position)[0][
                0
            ]
            confidence, best = (
                logits.index_fill(1, torch.tensor([MASK, PAD]), -torch.inf).softmax(1).max(1)
            )
            at = max(masks, key=confidence.__getitem__)
            ids[at] = best[at]
    return ids[len(PROMPT) : end].tolist()


@pytest.mark.parametrize("build", [llada, roberta])
def test_a_pass_reads_the_window_the_last_mask_and_the_suffix_at_their_positions(build, tmp_path):
    model, first_position = build(tmp_path)
    core, windows = cores.load(tmp_path, mask_token_id=MASK), (0, 5, 100)
    params = JOB | {"cache_mode": "none", "suffix": SUFFIX, "logit_bias": {str(PAD): -100}}
    outcomes = cores.run(core, [(PROMPT, params | {"suffix_window": each}) for each in windows])
    wanted = [plain_loop(model, first_position, window) for window in windows]
    assert [outcome.tokens for outcome in outcomes] == wanted
    assert wanted[0] != wanted[1] != wanted[2] == cores.run_one(core, PROMPT, **params).tokens


@pytest.mark.parametrize("family", ["llada", "dream"])
def test_caches_guidance_and_graphs_read_the_same_positions_as_the_reference_kernels(family):
    variants = [{"cache_mode": mode} for mode in ("none", "prefix", "dual")] + [{"cfg_scale": 0.3}]
    jobs = [(PROMPT, JOB | {"suffix_window": 3} | each) for each in variants]
    plain = cores.load(**golden.options(family), reference_kernels=True)
    tuned = cores.load(**golden.options(family))
    wanted = [cores.run(plain, [job])[0] for job in jobs]
    # A block's first pass has no cache yet, so up to there the three modes agree.
    assert family == "dream" or len({tuple(each.canvases[0]) for each in wanted[:3]}) == 1
    tokens = [outcome.tokens for outcome in wanted]
    assert [cores.run(tuned, [job])[0].tokens for job in jobs] == tokens
    assert with_replays(tuned) is None
    assert [outcome.tokens for outcome in cores.run(tuned, jobs)] == tokens


def test_a_blocks_rows_do_not_grow_with_max_tokens_unless_the_preset_turns_it_off():
    core = cores.load(**golden.options("llada"), defaults={"suffix_window": 8})

    def rows(**params):
        core.add(cores.request(core, 0, PROMPT, **JOB | {"max_nfe": 2} | params))
        return core.step().rows, core.step().rows

    fed = len(PROMPT) + 4 + 8 + 1
    assert rows(max_tokens=20) == rows(max_tokens=200) == (fed, 4)
    assert rows(max_tokens=200, cache_mode="prefix") == (fed, 4 + 8 + 1)
    assert rows(max_tokens=200, preset="reference") == (211, 211)
