"""Time a block's first pass under full attention, as `max_tokens` grows, with `suffix_window`.

    python -m benchmarks.suffix_window

The network has LLaDA-8B's widths and random weights. With fewer than its 32 layers, the vocabulary
shrinks in proportion, so that the head keeps its share of a pass.
"""

import argparse
import json
import statistics
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers as hf

from benchmarks import as_llada, shapes
from benchmarks.turns import machine, ratio, seconds_of, take_turns
from denoised.worker.config.options import EngineOptions
from denoised.worker.engine.load import load_core
from tests.support import cores

LAYERS = 32
BASE = "max_tokens 64"
CASES = {
    BASE: {"max_tokens": 64},
    "max_tokens 512": {"max_tokens": 512},
    "max_tokens 512, suffix_window 64": {"max_tokens": 512, "suffix_window": 64},
    "max_tokens 512, suffix_window 32": {"max_tokens": 512, "suffix_window": 32},
}


def load(args):
    vocab_size = shapes.LLADA_8B["vocab_size"] * args.layers // LAYERS
    config = hf.LlamaConfig(
        **shapes.LLADA_8B | {"vocab_size": vocab_size}, num_hidden_layers=args.layers
    )
    ours = as_llada.config(config, vocab_size - 1)
    shapes.DEVICE = "cpu"
    source = shapes.Shape(hf.LlamaForCausalLM, config, ours, as_llada.tensor_name)
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(ours))
        options = {"quantize": args.quantize, "threads": args.threads, "max_batch": 1}
        return load_core(EngineOptions(model=folder, device="cpu", **options), source)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--prompt-tokens", type=int, default=24)
    parser.add_argument("--quantize", choices=("none", "int8"), default="int8")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    args = parser.parse_args()
    first_pass = partial(cores.run_one, load(args), list(range(args.prompt_tokens)), max_nfe=1)
    assert first_pass(**CASES[BASE]).nfe == 1  # which also warms up
    sides = {name: partial(seconds_of, first_pass, **params) for name, params in CASES.items()}
    figures = take_turns(sides, args.rounds)
    print(f"{args.layers} layers, {args.prompt_tokens} tokens of prompt; {machine()}")
    for name, seconds in figures.items():
        times = ratio(seconds, figures[BASE])
        print(f"{name}: {1e3 * statistics.median(seconds):.0f} ms, {times} times")


if __name__ == "__main__":
    main()
