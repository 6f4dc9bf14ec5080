"""What bfloat16, int8 and 4 bits cost in quality, against our float32, on real weights.

    python -m benchmarks.quality

The text is the Python language reference that ships with the interpreter. A causal model predicts
each next token, and a masked LM a random quarter of the tokens.

`Q4_0` is llama.cpp's rounding of the matrices that int4 rounds. Its inputs and head stay exact,
which flatters it. `--stored-as` first rounds a decoder to a 4-bit checkpoint, so that the figures
are against that checkpoint's own exact results.
"""

import argparse
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import torch
from transformers import AutoTokenizer

from benchmarks.workloads import SMOLLM2, TYPES
from denoised.worker.config.options import EngineOptions
from denoised.worker.engine.load import load_core
from denoised.worker.kernels.cpu import instructions
from denoised.worker.models.checkpoint import Folder, Shards
from tests.support import cores, in_4_bits

MODELS = (SMOLLM2, "answerdotai/ModernBERT-base")
PRECISIONS = TYPES | {
    "int8 with bfloat16": {"dtype": "bfloat16", "quantize": "int8"},
    "int4": {"dtype": "float32", "quantize": "int4"},
    "Q4_0": {"dtype": "float32"},
    "auto": {},
}
LENGTH = 256


@dataclass(frozen=True)
class Figures:
    agreement: float  # of the most likely token
    kl: float  # nats a token
    perplexity: float  # over float32's
    tokens: int


class RoundedToQ4(Shards):
    """A checkpoint whose matrices, but for the embedding and head, have been through Q4_0."""

    def __init__(self, model, vocab_size):
        super().__init__(Folder(model, None).shards())
        self._vocab_size = vocab_size

    def read(self, name):
        tensor, kind = super().read(name), gguf.GGMLQuantizationType.Q4_0
        if tensor.dim() != 2 or len(tensor) == self._vocab_size:
            return tensor
        return torch.from_numpy(gguf.dequantize(gguf.quantize(tensor.float().numpy(), kind), kind))


def read_passages(tokenizer, count):
    """Evenly spread over the text, whose topics repeat some paragraphs."""
    paragraphs = dict.fromkeys(p for text in topics.values() for p in text.split("\n\n"))
    words = " ".join(paragraphs).split()
    starts = range(0, len(words) - LENGTH, len(words) // count)[:count]
    texts = [" ".join(words[start : start + LENGTH]) for start in starts]
    return [
        torch.tensor(ids) for ids in tokenizer(texts, truncation=True, max_length=LENGTH).input_ids
    ]


def predict(core, ids, seed):
    """Log probabilities at the positions that are scored, and the true tokens there."""
    if core.card.mask_id is None:
        logits = cores.logits(core, ids.tolist(), range(1, len(ids) + 1))
        return logits[:-1].log_softmax(1), ids[1:]
    hidden = torch.rand(len(ids), generator=torch.Generator().manual_seed(seed)) < 0.25
    hidden[[0, -1]] = False
    given = ids.masked_fill(hidden, core.card.mask_id).tolist()
    return cores.logits(core, given, [len(ids)] * len(ids))[hidden].log_softmax(1), ids[hidden]


def measure(model, precisions, passages):
    def load(precision):
        options = EngineOptions(model=model, device="cpu", max_batch=1, **PRECISIONS[precision])
        source = RoundedToQ4(model, reference.card.vocab_size) if precision == "Q4_0" else None
        return load_core(options, source)

    reference = load("float32")
    others = {precision: load(precision) for precision in precisions}
    sums, count = {precision: torch.zeros(3, dtype=torch.float64) for precision in precisions}, 0
    for seed, ids in enumerate(read_passages(AutoTokenizer.from_pretrained(model), passages)):
        exact, truth = predict(reference, ids, seed)
        count += len(truth)
        for precision, core in others.items():
            gaps = exact - (found := predict(core, ids, seed)[0])
            same = (exact.argmax(1) == found.argmax(1)).sum()
            loss = gaps.gather(1, truth[:, None]).sum()
            sums[precision] += torch.stack([same, (exact.exp() * gaps).sum(), loss])
    means = {precision: (total / count).tolist() for precision, total in sums.items()}
    return {f: Figures(same, kl, math.exp(loss), count) for f, (same, kl, loss) in means.items()}


def measure_stored(model, kind, precisions, passages):
    with tempfile.TemporaryDirectory() as temporary:
        (folder := Folder(model, None)).shards()
        stored = in_4_bits.store(folder.path, Path(temporary, kind), kind)
        return measure(str(stored), precisions, passages)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument(
        "--precisions", nargs="+", default=list(PRECISIONS)[1:-1], choices=list(PRECISIONS)[1:]
    )
    parser.add_argument("--passages", type=int, default=16, help=f"of {LENGTH} tokens")
    parser.add_argument("--stored-as", choices=("nvfp4", "int4"))
    args = parser.parse_args()
    for model in args.models:
        if args.stored_as:
            figures = measure_stored(model, args.stored_as, args.precisions, args.passages)
        else:
            figures = measure(model, args.precisions, args.passages)
        for precision, found in figures.items():
            print(
                f"{model}, {instructions.detect().name}, {precision}, {found.tokens} tokens: top-1 "
                f"{found.agreement:.1%}, KL {found.kl:.4f}, perplexity {found.perplexity - 1:+.2%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
