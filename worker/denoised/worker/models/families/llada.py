"""LLaDA, LLaDA-MoE and LLaDA2. Each network is Llama's under other names, and two add experts."""

from dataclasses import replace

from denoised.worker.errors import LoadError
from denoised.worker.models.architecture import Architecture, Mixture
from denoised.worker.models.config import Config
from denoised.worker.models.families import FAMILIES, Family, masked_defaults
from denoised.worker.models.families.llama import llama


def llada(config: Config) -> Architecture:
    for key in ("activation_type", "block_type", "layer_norm_type", "rope"):
        config.get(key)  # required: the default of each is not implemented
    config.require(
        activation_type="silu",
        alibi=False,
        attention_layer_norm=False,
        bias_for_layer_norm=False,
        block_group_size=1,
        block_type="llama",
        include_bias=False,
        include_qkv_bias=False,
        input_emb_norm=False,
        layer_norm_type="rms",
        layer_norm_with_affine=True,
        multi_query_attention=False,
        rope=True,
        scale_logits=False,
    )
    config.allow(
        *("alibi_bias_max", "attention_layer_norm_with_affine"),  # of options that are refused
        *("flash_attention", "flash_attn_varlen", "precision", "rope_full_precision"),
        *("init_cutoff_factor", "init_device", "init_fn", "init_std"),
        "mlp_ratio",  # mlp_hidden_size outranks it
    )
    as_llama = {
        "hidden_size": config.size("d_model"),
        "intermediate_size": config.get("mlp_hidden_size", None)
        or config.size("mlp_ratio", 4) * config.size("d_model"),
        "num_hidden_layers": config.size("n_layers"),
        "num_attention_heads": config.size("n_heads"),
        "num_key_value_heads": config.size("n_kv_heads", config.size("n_heads")),
        "vocab_size": config.size("embedding_size", config.size("vocab_size")),
        "max_position_embeddings": config.size("max_sequence_length"),
        "tie_word_embeddings": config.flag("weight_tying", True),
        "rms_norm_eps": config.get("rms_norm_eps", 1e-5),
    }
    renames = (
        ("model.embed_tokens", "model.transformer.wte"),
        ("model.norm", "model.transformer.ln_f"),
        ("model.layers", "model.transformer.blocks"),
        ("lm_head", "model.transformer.ff_out"),
        ("input_layernorm", "attn_norm"),
        ("post_attention_layernorm", "ff_norm"),
        ("self_attn.o_proj", "attn_out"),
        ("self_attn.", ""),
        ("mlp.gate_proj", "ff_proj"),
        ("mlp.up_proj", "up_proj"),
        ("mlp.down_proj", "ff_out"),
    )
    return replace(llama(config.derive(config.values | as_llama)), renames=renames)


def llada_moe(config: Config) -> Architecture:
    config.require(
        moe_router_enable_expert_bias=False,
        moe_router_score_function="softmax",
        routed_scaling_factor=1,
        shared_expert_intermediate_size=None,
    )
    for key in ("router_num_group", "router_topk_group"):
        if config.get(key, 0) > 0:  # its config class writes a negative number for "none"
            config.require(**{key: None})
    # Its code never renormalises, and only a dense layer has the dense width.
    config.allow("norm_topk_prob", "dense_intermediate_size")
    routed = config.get("moe_layer_freq")
    width_key = "expert_intermediate_size" if all(routed) else "dense_intermediate_size"
    network = llama(config.with_defaults(rms_norm_eps=1e-5), width_key, partial_rotary=True)
    network = replace(network, qk_norm=config.flag("qk_layernorm", False))
    mixture = replace(config.mixture("expert_intermediate_size"), renormalise=False)
    return network.with_experts(mixture, lambda n: routed[n] != 0)


def llada2(config: Config) -> Architecture:
    config.require(expert_capacity=None)  # LLaDA2.2's router, which has the same tensors
    mixture = replace(
        config.mixture("moe_intermediate_size"),
        groups=config.size("n_group", 8),
        chosen_groups=config.size("topk_group", 4),
    )
    _check_groups(mixture)
    return _llada2(config, mixture)


def llada2_2(config: Config) -> Architecture:
    config.allow("n_group", "topk_group")  # its router has no groups
    mixture, capacity = config.mixture("moe_intermediate_size"), config.size("expert_capacity")
    if not mixture.chosen <= capacity <= mixture.experts:
        raise LoadError(
            f"config.json has expert_capacity = {capacity}, which cannot choose {mixture.chosen} "
            f"of {mixture.experts} experts."
        )
    return _llada2(config, replace(mixture, capacity=capacity, window=config.size("block_size")))


def _edit_ids(config: Config) -> tuple[int, int]:
    ids = config.size("delete_token_id", 156930), config.size("split_token_id", 156931)
    if ids[0] == ids[1] or max(ids) >= config.size("vocab_size"):
        raise LoadError(
            f"delete_token_id and split_token_id are {ids[0]} and {ids[1]}. config.json must give "
            "two different ids within the vocabulary."
        )
    return ids


def _llada2(config: Config, mixture: Mixture) -> Architecture:
    config = config.with_defaults(
        partial_rotary_factor=0.5, rms_norm_eps=1e-5, routed_scaling_factor=2.5
    )
    config.require(
        moe_router_enable_expert_bias=True,
        norm_head=False,
        norm_softmax=False,
        norm_topk_prob=True,
        score_function="sigmoid",
        use_bias=False,
        use_qkv_bias=False,
        use_rmsnorm=True,
        using_split_qkv_in_self_attention=False,
    )
    renames = (
        ("embed_tokens", "word_embeddings"),
        ("self_attn.qkv_proj", "attention.query_key_value"),
        ("self_attn.o_proj", "attention.dense"),
        ("self_attn.q_norm", "attention.query_layernorm"),
        ("self_attn.k_norm", "attention.key_layernorm"),
    )
    network = replace(
        llama(config, partial_rotary=True),
        qk_norm=config.flag("use_qk_norm", True),
        fused_qkv=True,
        renames=renames,
    )
    mixture = replace(
        mixture,
        scoring="sigmoid",
        scale=config.number("routed_scaling_factor"),
        shared_width=config.get("num_shared_experts", 0) * config.size("moe_intermediate_size"),
    )
    return network.with_experts(mixture, lambda n: n >= config.get("first_k_dense_replace", 0))


def _check_groups(mixture: Mixture) -> None:
    size, rest = divmod(mixture.experts, mixture.groups)
    kept = mixture.chosen_groups
    if rest or size < 2 or kept > mixture.groups or kept * size < mixture.chosen:
        raise LoadError(
            f"config.json has n_group = {mixture.groups} and topk_group = {kept}, which cannot "
            f"choose {mixture.chosen} of {mixture.experts} experts."
        )


_MOE_MASK, _MOE_ENDS = 156895, (156892, "<|role_end|>")

LLADA = Family(
    "LLaDAModelLM",
    llada,
    "full",
    masked_defaults(32, 0.9, cache_mode="dual"),
    mask=126336,
    ends=(126081, "<|eot_id|>"),
)
LLADA_MOE = Family(
    "LLaDAMoEModel(LM)?",
    llada_moe,
    "full",
    masked_defaults(32, 0.9),
    mask=_MOE_MASK,
    ends=_MOE_ENDS,
)
LLADA2 = Family(
    "LLaDA2MoeModelLM",
    llada2,
    "block",
    masked_defaults(32, 0.95),
    grid_from_zero=True,
    rounded=True,
    mask=_MOE_MASK,
    ends=_MOE_ENDS,
    name_hint=r"llada[-_]?2[._]0(?!\d)",
    code_hint=r"(?s)\A(?!.*editing_threshold).*def generate\(",  # a sampler that cannot edit
)
LLADA2_1 = replace(
    LLADA2,
    strategy="editing",
    defaults=masked_defaults(32, 0.7, edit_threshold=0.5, max_edit_steps=16),
    name_hint=r"llada[-_]?2[._]1(?!\d)",
    code_hint="editing_threshold",
)
LLADA2_2 = Family(
    LLADA2.architecture,
    llada2_2,
    "insert_delete",
    masked_defaults(32, 0.5, max_denoising_steps=32, edit_threshold=0.0, max_edit_steps=16),
    grid_from_zero=True,
    rounded=True,
    configured={"block_size": "block_size"},
    mask=_MOE_MASK,
    ends=(*_MOE_ENDS, 156900),
    edit_ids=_edit_ids,
    key_hint="expert_capacity",
)
FAMILIES.register("llada", LLADA)
FAMILIES.register("llada_moe", LLADA_MOE)
FAMILIES.register("llada2", LLADA2)
FAMILIES.register("llada2_1", LLADA2_1)
FAMILIES.register("llada2_2", LLADA2_2)
