"""A Llama network under LLaDA's config and tensor names: the two differ in nothing else."""

_NAMES = {
    "model.embed_tokens": "model.transformer.wte",
    "model.norm": "model.transformer.ln_f",
    "model.layers": "model.transformer.blocks",
    "lm_head": "model.transformer.ff_out",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ff_norm",
    "self_attn.o_proj": "attn_out",
    "self_attn.": "",
    "mlp.gate_proj": "ff_proj",
    "mlp.up_proj": "up_proj",
    "mlp.down_proj": "ff_out",
}


def tensor_name(name):
    for llama, llada in _NAMES.items():
        name = name.replace(llama, llada)
    return name


def config(llama, mask_id):
    return {
        "architectures": ["LLaDAModelLM"],
        "activation_type": "silu",
        "block_type": "llama",
        "layer_norm_type": "rms",
        "rope": True,
        "include_bias": False,
        "d_model": llama.hidden_size,
        "n_layers": llama.num_hidden_layers,
        "n_heads": llama.num_attention_heads,
        "n_kv_heads": llama.num_key_value_heads,
        "mlp_hidden_size": llama.intermediate_size,
        "vocab_size": llama.vocab_size,
        "max_sequence_length": llama.max_position_embeddings,
        "rope_theta": llama.rope_parameters["rope_theta"],
        "rms_norm_eps": llama.rms_norm_eps,
        "weight_tying": llama.tie_word_embeddings,
        "mask_token_id": mask_id,
    }


def moe_config(qwen3_moe):
    """LLaDA-MoE is Qwen3-MoE's network, under the same tensor names."""
    same = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    same += ("num_experts", "num_experts_per_tok", "vocab_size", "max_position_embeddings")
    return {key: getattr(qwen3_moe, key) for key in (*same, "rms_norm_eps")} | {
        "architectures": ["LLaDAMoEModel"],
        "expert_intermediate_size": qwen3_moe.moe_intermediate_size,
        "moe_layer_freq": [1] * qwen3_moe.num_hidden_layers,
        "qk_layernorm": True,
        "rope_theta": qwen3_moe.rope_parameters["rope_theta"],
        "tie_word_embeddings": False,
    }
