"""Tokenizers of each style, and model cards and commands around them."""

from functools import cache

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from denoised.protocol.commands import Generate
from denoised.worker.card import ModelCard, Rules, TokenizerFiles
from denoised.worker.text.frontend import Frontend
from tests.support.tiny_models import END, MASK, MASK_ID, TURN_END, TURN_START, byte_level_tokenizer

SPECIALS = [END, TURN_START, TURN_END, MASK]
SPARE_ROWS = 5  # the model's ids that the tokenizer does not know
WORDS = ["the", "sky", "is", "blue", "why", "東京"]
LETTERS = [*"abcdefghijklmnopqrstuvwxyz.,?'<|>:"]


def _unigram(extra: list[str]) -> Tokenizer:
    pieces = [*SPECIALS, *extra, "▁", "▁▁", "\n", *LETTERS, *WORDS, *(f"▁{w}" for w in WORDS)]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, bool(extra)))
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{TURN_START} $A", special_tokens=[(TURN_START, 1)]
    )
    return tokenizer


def _metaspace() -> Tokenizer:
    tokenizer = _unigram([])
    tokenizer.normalizer = normalizers.Replace("\n", " ")  # as XLM-R's does
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    return tokenizer


def _byte_fallback() -> Tokenizer:
    tokenizer = _unigram([f"<0x{byte:02X}>" for byte in range(256)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    return tokenizer


def _wordpiece() -> Tokenizer:
    pieces = [*SPECIALS, *WORDS, "n't", "'s", *LETTERS, *(f"##{letter}" for letter in LETTERS)]
    tokenizer = Tokenizer(models.WordPiece({p: n for n, p in enumerate(pieces)}, unk_token=END))
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing((TURN_END, 2), (TURN_START, 1))
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


STYLES = {
    "byte_level": byte_level_tokenizer(),
    "byte_fallback": _byte_fallback(),
    "metaspace": _metaspace(),
    "wordpiece": _wordpiece(),
}


def card(style="byte_level", *, strategy="full", template=None, **changes) -> ModelCard:
    tokenizer = STYLES[style]
    fields = {
        "name": "tiny",
        "family": "llada",
        "fingerprint": "f00d",
        "device": "cpu",
        "dtype": "float32",
        "vocab_size": tokenizer.get_vocab_size() + SPARE_ROWS,
        "context_length": 4096,
        "mask_id": None if strategy == "draft" else MASK_ID,
        "end_ids": (2,),
        "rules": Rules(strategy),
        "tokenizer": TokenizerFiles(tokenizer.to_str(), template, {"eos_token": TURN_END}),
        "default_max_tokens": 512,
        "family_defaults": {} if strategy == "draft" else {"block_size": 8},
    }
    return ModelCard(**fields | changes)


@cache
def frontend(style="byte_level", **changes) -> Frontend:
    return Frontend(card(style, **changes), "w1")


def command(prompt="why", *, params=None, source=None, **fields) -> Generate:
    is_chat = isinstance(prompt, list) and prompt and isinstance(prompt[0], dict)
    base = {"type": "chat", "messages": prompt} if is_chat else {"type": "prompt", "prompt": prompt}
    return Generate.model_validate(
        {"rid": "r", "input": base | (source or {}), "sampling_params": params or {}, **fields}
    )


def opened(front: Frontend, *args, resume=None, **kwargs):
    return front.open(command(*args, **kwargs), key="k", arrived_s=0.0, resume=resume)
