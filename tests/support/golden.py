"""The golden cases: each family's reference code, run on a tiny network with random weights."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

GOLDEN = Path(__file__).parents[1] / "golden"
MODELS = sorted(path.parent.name for path in GOLDEN.glob("*/cases.json"))
FAMILIES = [name for name in MODELS if name != "dflash"]  # which is a Qwen3 with its drafter
FULL_ATTENTION = {"llada", "llada_moe", "dream", "a2d_qwen3_mdlm"}
DREAM_ORDERS = {"maskgit_plus": "confidence", "topk_margin": "margin", "entropy": "entropy"}


@dataclass(frozen=True)
class Case:
    name: str
    prompt: list
    params: dict
    tokens: list  # the expected `token_ids`
    output: list  # untrimmed
    passes: int
    canvases: list
    rounds: list  # of drafting: each one's `draft`, and how many of its tokens were `accepted`


def read(family):
    return json.loads((GOLDEN / family / "cases.json").read_text())


def options(family):
    """The engine options that a golden folder needs."""
    ids = read(family)["special_ids"]
    if family == "dflash":
        model, drafter = (str(GOLDEN / family / part) for part in ("target", "drafter"))
        return {"model": model, "drafter": drafter, "dtype": "float32"}
    return {
        "model": str(GOLDEN / family),
        "family": family,
        "dtype": "float32",
        "mask_token_id": ids["mask"],
        "eos_token_id": [ids["eos"]],
    }


def cases(family, *, drafting_adapter=True):
    """Nemotron's folder has a drafting adapter. Some of its cases are for a copy without one."""
    data = read(family)
    found = []
    for case in data["cases"]:
        if case["strategy"].get("lora", drafting_adapter) != drafting_adapter:
            continue
        params = _params(family, case)
        tokens = case["output_ids"][: params["max_tokens"]]
        if (eos := data["special_ids"]["eos"]) in tokens:
            tokens = tokens[: tokens.index(eos)]
        rounds = case.get("rounds", [])
        canvases = [] if rounds else [step["canvas"] for step in case["steps"]]
        output, passes = case["output_ids"], case["forward_passes"]
        found.append(
            Case(case["name"], case["prompt_ids"], params, tokens, output, passes, canvases, rounds)
        )
    return found


def _params(family, case):
    given = case["strategy"]
    length, block = given["gen_length"], given.get("block_length", given["gen_length"])
    params = {
        "temperature": 0,
        "max_tokens": length,
        "block_size": block,
        "accept_threshold": min(given.get("threshold", 1), 1),
    }
    if "cache" in given or family in FULL_ATTENTION:
        params["cache_mode"] = given.get("cache", "none").replace("block", "prefix")
    if "cfg_scale" in given:
        params["cfg_scale"] = given["cfg_scale"]
    if given["name"] in ("autoregressive", "self_speculation", "dflash"):
        del params["accept_threshold"]
    match given["name"]:
        case "autoregressive":
            del params["block_size"]
            params["decoding_mode"] = "autoregressive"
        case "seeded_block":
            params["decoding_mode"] = "diffusion"
        case "self_speculation":
            params["draft_threshold"] = given["draft_threshold"]
        case "low_confidence":
            params["max_denoising_steps"] = given["steps"] // math.ceil(length / block)
        case "factor":
            params["accept_factor"] = given["factor"]
        case "dream":
            params["max_denoising_steps"] = given["steps"]
            params["unmask_order"] = DREAM_ORDERS[given["order"]]
        case "block_static" | "block_dynamic":
            params["max_denoising_steps"] = given["steps_per_block"]
        case "block_sequential":
            params["max_denoising_steps"] = given["steps_per_block"]
            params["unmask_order"] = "left_to_right"
        case "edit":
            params["edit_threshold"] = min(given["edit_threshold"], 1)
            params["max_edit_steps"] = given["max_post_steps"]
            params["max_denoising_steps"] = block // given["min_commit"]
        case "insert_delete":
            params["edit_threshold"] = given["edit_threshold"]
            params["max_edit_steps"] = given["max_post_steps"]
            params["max_denoising_steps"] = given["steps_per_block"]
        case "sub_block":
            params["sub_block_size"] = given["sub_block_length"]
            params["max_tokens"] = len(case["output_ids"])
    return params
