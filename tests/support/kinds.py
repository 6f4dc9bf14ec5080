"""A tiny core of every kind of decoding, each with a tokenizer that fits its vocabulary."""

import string
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from denoised.worker.config.card import TokenizerFiles
from denoised.worker.engine.core import EngineCore
from tests.support import cores, golden, oracles, tiny_models

# A name -> the model, and the parameters that bring out its way of decoding.
KINDS = {
    "full": ("llada", {"block_size": 8}),
    "guidance": ("llada", {"block_size": 8, "cfg_scale": 1.0}),
    "shifted": ("dream", {"block_size": 8}),
    "masked-lm": ("bert", {"block_size": 8}),
    "block": ("sdar", {}),
    "multi-block": ("a2d_qwen3_bd3lm", {"block_size": 4, "buffer_size": 3}),
    "editing": ("llada2_1", {"block_size": 8, "edit_threshold": 0.1}),
    "insert-delete": ("llada2_2", {"max_denoising_steps": 4, "max_edit_steps": 3}),
    "sub-blocks": ("fast_dllm_v2", {"block_size": 8, "sub_block_size": 4, "cache_mode": "dual"}),
    "canvas": ("gemma", {"max_denoising_steps": 4, "diffusion_eb_confidence": 3.0}),
    "draft": ("llama", {}),
    "drafter": ("dflash", {}),
    "self-speculation": ("nemotron", {}),
    "seeded-blocks": ("nemotron", {"decoding_mode": "diffusion"}),
}
PROMPT = [11, 23, 35, 47, 59, 17, 29, 41, 53, 12, 24]

_PIECES = [
    '{"',
    '":',
    '",',
    '"}',
    "ab",
    "12",
    "00",
    "true",
    "null",
    "false",
    "],",
    "[]",
    "th",
    "e\n",
]


@cache
def core_of(model, **options):
    """Whatever its family advises, it samples from the plain softmax by default."""
    options = {"defaults": {"temperature": 1, "top_p": 1}} | options
    if model in golden.MODELS:
        return with_tokenizer(cores.load(**golden.options(model), **options))
    with tempfile.TemporaryDirectory() as folder:
        if model == "llama":  # its tokenizer has every byte, so it writes halves of characters
            return cores.load(tiny_models.build_chat_model(Path(folder)), **options)
        if model == "gemma":
            oracles.gemma(folder)
            return with_tokenizer(cores.load(folder, **options))
        config = hf.BertConfig(**oracles.DECODER | {"vocab_size": 128})
        oracles.saved(hf.BertForMaskedLM(config), folder)
        return with_tokenizer(cores.load(folder, mask_token_id=4, **options))


def setup(kind, **options):
    model, params = KINDS[kind]
    return core_of(model, **options), params


def predicted_positions(core, batch, rows):
    """Where each row's token goes. On a causal model, only a mask predicts its own position."""
    card = core.card
    mask = card.drafter.mask_id if card.drafter else card.mask_id or -1
    causal = (batch.tokens[rows] != mask) & card.decoding.traits.causal
    return batch.positions[rows] + (causal | card.decoding.shifted)


@cache
def _tokenizer(text):
    return Tokenizer.from_str(text)


def encode(core, text):
    return _tokenizer(core.card.tokenizer.json).encode(text).ids


def decode(core, ids):
    return _tokenizer(core.card.tokenizer.json).decode(ids, skip_special_tokens=False)


def with_tokenizer(core):
    card, bytewise = core.card, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    texts = [*string.printable[:95], "\n", *_PIECES]
    pieces = iter(bytewise.pre_tokenize_str(text)[0][0] for text in texts)
    reserved = {card.mask_id, *card.end_ids, *card.decoding.edit_ids}
    spellings = [
        f"<|{token}|>" if token in reserved else next(pieces, f"<|{token}|>")
        for token in range(card.vocab_size)
    ]
    vocabulary = {spelling: token for token, spelling in enumerate(spellings)}
    merges = [tuple(spelling) for spelling in spellings if len(spelling) == 2]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = bytewise, decoders.ByteLevel()
    tokenizer.add_special_tokens([spelling for spelling in spellings if spelling[:2] == "<|"])
    card = replace(card, tokenizer=TokenizerFiles(tokenizer.to_str(), None, {}))
    # It has no adaptive planner, so its passes do not depend on their times.
    return EngineCore(card, core.scheduler, core.executor)
