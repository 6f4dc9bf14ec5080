"""The parts in the order that they run: the checks, the timings with targets, and the rest."""

import shutil
from dataclasses import dataclass, replace

from tests.support import golden

CONTROL_GROUPS = 4


@dataclass(frozen=True)
class Part:
    """Its `work` is a generator of figures. A list under the key "faults" fails the part."""

    name: str
    about: str
    work: str  # "module:function"
    arguments: tuple = ()
    stage: str = "checks"
    gb: int = 0  # of free memory. A part that needs any has the card to itself
    needs: tuple[str, ...] = ()  # of "fp8", "two GPUs" and "Redis"

    def lacks(self, card):
        """Why it cannot run on this card, or None."""
        has = {
            "fp8": card["capability"] >= [8, 9],
            "two GPUs": card["count"] > 1,
            "Redis": any(map(shutil.which, ("valkey-server", "redis-server"))),
        }
        missing = [need for need in self.needs if not has[need]]
        missing += [f"{self.gb} GB free"] if card["free_gb"] < self.gb else []
        return f"needs {' and '.join(missing)}" if missing else None

    def is_named_by(self, word):
        return word in (self.name, self.stage, self.name.partition("/")[0])


def _part(name, about, work, *arguments, **more):
    return Part(name, about, f"{__package__}.{work}", arguments, **more)


CARD = _part("card", "Its name, memory rate and matmul rate", "card:describe")

_FP8, _REDIS, _TWO = ("fp8",), ("Redis",), ("two GPUs",)
# A released shape, and what it needs with all its layers. `speed.MODELS` builds them.
_SHAPES = {
    "llada_8b": (36, ()),
    "sdar_8b": (36, ()),
    "gemma_fp8": (45, _FP8),
    "gemma_nvfp4": (30, ()),
    "gemma_bfloat16": (70, ()),
    "gemma_int4": (22, ()),
    "llada_8b_fp8_blocks": (30, _FP8),
    "gemma_fp8_head": (45, _FP8),  # it differs from gemma_fp8 in one matmul, so is only timed
}
_WITH_TARGETS, _OTHERS = [*_SHAPES][:4], [*_SHAPES][4:-1]


def _widths(model):
    about = "Two layers at the released widths, against the reference kernels"
    return _part(f"widths/{model}", about, "widths:check", model, gb=20, needs=_SHAPES[model][1])


def _timing(group, about, work, model):
    gb, needs = _SHAPES[model]
    return _part(f"{group}/{model}", about, f"speed:{work}", model, gb=gb, needs=needs)


def _steps(model):
    return _timing("steps", "Step times with and without graphs, and a profile", "steps", model)


def _ranks(backend, needs):
    for work, about in {"golden": "the golden cases", "formats": "LoRA, 4 bits and FP8"}.items():
        name, about = f"{backend}/{work}", f"Two ranks: {about}"
        yield _part(name, about, f"tiny:ranks_{work}", backend, needs=needs)


# Those that share the card start with the longest.
_CHECKS = [
    _part("kernels", "Each kernel against ordinary PyTorch", "tiny:kernels"),
    _part("serve", "Streams, an abort and a killed worker", "serving:check", needs=_REDIS),
    *_ranks("gloo", ()),
    *_ranks("nccl", _TWO),
    _part("int4", "Every 4-bit checkpoint, and --quantize int4", "tiny:int4"),
    _part("fp8", "FP8 checkpoints, --quantize fp8 and --fp8-head", "tiny:fp8", needs=_FP8),
    *(
        _part(f"controls/{n + 1}", "Sampling controls and a grammar", "tiny:controls", n)
        for n in range(CONTROL_GROUPS)
    ),
    _part("images", "DiffusionGemma's images", "tiny:images"),
    _part("grammars", "A schema, a regex and a choice, from text to text", "tiny:grammars"),
    _part("lora", "Jobs with and without an adapter", "tiny:lora"),
    _part("failed_capture", "Going on without a graph that failed", "tiny:failed_capture"),
    _part("masked_lms", "BERT, RoBERTa and ModernBERT", "tiny:masked_lms"),
    *(
        _part(f"golden/{family}", "Its reference code's tokens and logits", "tiny:family", family)
        for family in golden.MODELS
    ),
    _part("memory", "A real out-of-memory, in a step and in a load", "widths:memory", gb=20),
    _part("self_conditioning", "Its sparse product", "widths:self_conditioning", gb=10),
    *map(_widths, _WITH_TARGETS),
]
_TARGETS = [
    *map(_steps, [*_WITH_TARGETS, "gemma_fp8_head"]),
    _part(
        "queue", "LLaDA-8B through the queue, and aborts", "serving:measure", gb=36, needs=_REDIS
    ),
]
_EXTRAS = [
    *(_timing("untuned", "Step times with --autotune-s 0", "untuned", m) for m in _WITH_TARGETS),
    *(part for model in _OTHERS for part in (_widths(model), _steps(model))),
    _timing("peer", "transformers' logits, and its time for a job", "llada_peer", "llada_8b"),
    _timing("peer", "transformers' time for a step", "gemma_peer", "gemma_bfloat16"),
]
PARTS = [
    *_CHECKS,
    *(replace(part, stage="targets") for part in _TARGETS),
    *(replace(part, stage="extras") for part in _EXTRAS),
]


def choose(only, skip):
    """The parts that these words name, in their usual order. Raises ValueError."""
    if unknown := [w for w in only + skip if not any(part.is_named_by(w) for part in PARTS)]:
        raise ValueError(f"there is no part {unknown[0]}. --list shows them")
    named = [part for part in PARTS if not only or any(map(part.is_named_by, only))]
    if chosen := [part for part in named if not any(map(part.is_named_by, skip))]:
        return chosen
    raise ValueError("--skip leaves no part to run")
