"""From each kind of `config.json` to the options of our transformer."""

from collections.abc import Callable
from dataclasses import replace

from denoised.worker.errors import LoadError
from denoised.worker.models.architecture import Architecture, LayerShape, Mixture
from denoised.worker.models.config import Config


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
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_size = config.size("head_dim", hidden // heads)
    rotary = config.rotary(head_size, partial=partial_rotary)
    layer = LayerShape(heads, _key_heads(config), head_size, rotary, config.size(width_key))
    return Architecture(
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden,
        context_length=config.size("max_position_embeddings"),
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


def qwen3_moe(config: Config) -> Architecture:
    # transformers 5 saves the count under the second name.
    config = config.with_defaults(num_experts=config.get("num_local_experts", None))
    renormalise = config.flag("norm_topk_prob", False)
    mixture = replace(_mixture(config, "moe_intermediate_size"), renormalise=renormalise)
    dense, every = config.get("mlp_only_layers", []), config.size("decoder_sparse_step", 1)
    return _with_experts(qwen3(config), mixture, lambda n: n not in dense and (n + 1) % every == 0)


def llada(config: Config) -> Architecture:
    for key in ("activation_type", "block_type", "layer_norm_type", "rope"):
        config.get(key)  # left out, each means a form that we do not implement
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
    return replace(llama(Config(config.values | as_llama)), renames=renames)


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
    routed = config.get("moe_layer_freq")
    width_key = "expert_intermediate_size" if all(routed) else "dense_intermediate_size"
    network = llama(config.with_defaults(rms_norm_eps=1e-5), width_key, partial_rotary=True)
    network = replace(network, qk_norm=config.flag("qk_layernorm", False))
    mixture = replace(_mixture(config, "expert_intermediate_size"), renormalise=False)
    return _with_experts(network, mixture, lambda n: routed[n] != 0)


def llada2(config: Config) -> Architecture:
    config = config.with_defaults(
        n_group=8,
        partial_rotary_factor=0.5,
        rms_norm_eps=1e-5,
        routed_scaling_factor=2.5,
        topk_group=4,
    )
    config.require(
        expert_capacity=None,  # LLaDA2.2 routes by block, with the same tensors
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
        _mixture(config, "moe_intermediate_size"),
        scoring="sigmoid",
        groups=config.size("n_group"),
        chosen_groups=config.size("topk_group"),
        scale=config.number("routed_scaling_factor"),
        shared_width=config.get("num_shared_experts", 0) * config.size("moe_intermediate_size"),
    )
    _check_groups(mixture)
    return _with_experts(network, mixture, lambda n: n >= config.get("first_k_dense_replace", 0))


def diffusion_gemma(config: Config) -> Architecture:
    text = Config(config.get("text_config"))
    config.require(tie_word_embeddings=True)
    text.require(
        hidden_activation="gelu_pytorch_tanh",
        attention_bias=False,
        tie_word_embeddings=True,
        attention_k_eq_v=True,
    )
    if text.get("layer_types")[-1] != "full_attention":  # transformers would change it
        raise LoadError("config.json does not end layer_types with full_attention.")
    if text.get("use_bidirectional_attention", None) != "vision":
        text.require(use_bidirectional_attention=None)
    return Architecture(
        vocab_size=text.size("vocab_size"),
        hidden_size=text.size("hidden_size"),
        context_length=text.size("max_position_embeddings"),
        eps=text.number("rms_norm_eps", 1e-6),
        layers=tuple(_gemma_layer(text, n, kind) for n, kind in enumerate(text.get("layer_types"))),
        tied=True,
        qk_norm=True,
        gemma=True,
        logit_cap=text.number("final_logit_softcapping", 30.0),
        renames=(
            ("model.", "model.decoder."),
            ("encoder.layers", "model.encoder.language_model.layers"),
        ),
        unused=(r"^model\.encoder\.",),  # vision, and tied copies of the decoder's weights
    )


def _gemma_layer(text: Config, index: int, kind: str) -> LayerShape:
    if kind not in ("sliding_attention", "full_attention"):
        raise LoadError(f"config.json has {kind!r} in layer_types, which is not implemented.")
    slides = kind == "sliding_attention"
    if "per_layer_config" in text.values:
        own = {int(n): v for n, v in text.get("per_layer_config", {}).items()}.get(index, {})
    elif slides:
        own = {}
    else:
        own = {"head_dim": text.size("global_head_dim", 512)}
        if key_heads := text.get("num_global_key_value_heads", None):
            own["num_key_value_heads"] = key_heads
    layer = Config(text.values | own | {"rope_parameters": text.get("rope_parameters")[kind]})
    return LayerShape(
        heads=layer.size("num_attention_heads"),
        key_heads=_key_heads(layer),
        head_size=layer.size("head_dim"),
        rotary=layer.rotary(layer.size("head_dim")),
        width=layer.size("intermediate_size"),
        mixture=_mixture(layer, "moe_intermediate_size", "top_k_experts"),
        window=layer.size("sliding_window") if slides else None,
        values_from_keys=not slides,
    )


def _key_heads(config: Config) -> int:
    heads = config.size("num_attention_heads")
    key_heads = config.size("num_key_value_heads", heads)
    if heads % key_heads:
        raise LoadError(f"config.json has {heads} heads, which {key_heads} KV heads do not divide.")
    return key_heads


def _mixture(config: Config, width_key: str, chosen_key: str = "num_experts_per_tok") -> Mixture:
    experts, chosen = config.size("num_experts"), config.size(chosen_key)
    if chosen > experts:
        raise LoadError(f"config.json has {chosen_key} = {chosen}, but only {experts} experts.")
    return Mixture(experts, chosen, config.size(width_key))


def _check_groups(mixture: Mixture) -> None:
    size, rest = divmod(mixture.experts, mixture.groups)
    kept = mixture.chosen_groups
    if rest or size < 2 or kept > mixture.groups or kept * size < mixture.chosen:
        raise LoadError(
            f"config.json has n_group = {mixture.groups} and topk_group = {kept}, which cannot "
            f"choose {mixture.chosen} of {mixture.experts} experts."
        )


def _with_experts(
    network: Architecture, mixture: Mixture, routed: Callable[[int], bool]
) -> Architecture:
    layers = [
        replace(layer, mixture=mixture) if routed(n) else layer
        for n, layer in enumerate(network.layers)
    ]
    return replace(network, layers=tuple(layers))
