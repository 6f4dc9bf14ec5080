"""Llama, and the Qwen models that differ from it by an option or two. Most networks start here."""

from dataclasses import replace

from denoised.worker.models.architecture import Architecture, LayerShape
from denoised.worker.models.config import Config
from denoised.worker.models.families import FAMILIES, Family


def llama(
    config: Config, width_key: str = "intermediate_size", *, partial_rotary: bool = False
) -> Architecture:
    count = config.size("num_hidden_layers")
    config.require(
        hidden_act="silu",
        mlp_bias=False,
        use_sliding_window=False,
        layer_types=["full_attention"] * count,
        use_mrope=False,
        rope_interleaved=False,
        clip_qkv=None,
        dual_chunk_attention_config=None,
    )
    config.allow("sliding_window", "max_window_layers")  # without use_sliding_window
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_size = config.size("head_dim", hidden // heads)
    rotary = config.rotary(head_size, partial=partial_rotary)
    layer = LayerShape(heads, config.key_heads(), head_size, rotary, config.size(width_key))
    return Architecture(
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden,
        context_length=max(config.size("max_position_embeddings"), rotary.stretched_context),
        eps=config.number("rms_norm_eps", 1e-6),
        layers=(layer,) * count,
        tied=config.flag("tie_word_embeddings", False),
        qkv_bias=config.flag("attention_bias", False),
        output_bias=config.flag("attention_bias", False),
        unused=(r"rotary_emb\.inv_freq$",),
    )


def qwen2(config: Config) -> Architecture:
    return replace(llama(config), qkv_bias=True, output_bias=False)


def qwen3(config: Config) -> Architecture:
    return replace(llama(config), qk_norm=True)


FAMILIES.register("llama", Family("LlamaForCausalLM", llama, "draft", ends=("<|eot_id|>",)))
FAMILIES.register("qwen2", Family("Qwen2ForCausalLM", qwen2, "draft", ends=("<|im_end|>",)))
FAMILIES.register("qwen3", Family("Qwen3ForCausalLM", qwen3, "draft", ends=("<|im_end|>",)))
