"""Facts about the released checkpoints: config values, tensor names and shapes, and totals.

Names are those of each weight index or, where we have none, of the family's modeling code.
Shapes are those of the modeling code. Nothing here comes from our loader. Each entry says what
its facts rest on, as the hub's own files were not at hand:

INDEX   a copy of its config.json and weight index (github.com/yjyddq/DARE, under models/)
CONFIG  a copy of its config.json, and a parameter count reported from the hub's metadata
QUOTED  config values and a parameter count as other public projects quote them
BASE    no file of its own: the sizes and count of the model that it was trained from

Fast-dLLM v2's files are from github.com/Satgoy152/DualDiffusion. `SETTINGS`, at the end, has what
each release is to be served with.
"""

# ruff: noqa: C408
from dataclasses import dataclass, field, replace

INDEX, CONFIG, QUOTED, BASE = "index", "config", "quoted", "base"


@dataclass(frozen=True)
class Release:
    names: dict  # hub name -> what its facts rest on
    family: str
    config: dict
    tensors: dict  # name -> shape
    count: int | None  # of tensors, where a source gives it
    parameters: int
    mask: int | None
    ends: tuple  # without those that only the tokenizer gives
    generation: dict = field(default_factory=dict)


def under(prefix, tensors):
    return {f"{prefix}.{name}": shape for name, shape in tensors.items()}


def numbered(prefix, groups):
    return {f"{prefix}.{n}.{k}": v for n, group in enumerate(groups) for k, v in group.items()}


def weights(**shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def mlp(hidden, width):
    return weights(gate_proj=(width, hidden), up_proj=(width, hidden), down_proj=(hidden, width))


def experts(hidden, width, count):
    return weights(gate=(count, hidden)) | numbered("experts", [mlp(hidden, width)] * count)


def attention(hidden, queries, keys, *, bias=False, norm=None):
    rows = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
    tensors = weights(**{name: (n, hidden) for name, n in rows.items()}, o_proj=(hidden, queries))
    tensors |= {f"{name}.bias": (n,) for name, n in rows.items() if bias}
    return tensors | (weights(q_norm=(norm,), k_norm=(norm,)) if norm else {})


def norms(hidden):
    return weights(input_layernorm=(hidden,), post_attention_layernorm=(hidden,))


def decoder(vocab, hidden, layers, attend, feed, *, head=True):
    layer = norms(hidden) | under("self_attn", attend) | under("mlp", feed)
    body = weights(embed_tokens=(vocab, hidden), norm=(hidden,))
    tensors = under("model", body | numbered("layers", [layer] * layers))
    return tensors | (weights(lm_head=(vocab, hidden)) if head else {})


def sizes(architecture, vocab, hidden, layers, heads, key_heads, context, theta, **more):
    return {
        "architectures": [architecture],
        "vocab_size": vocab,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "max_position_embeddings": context,
        "rope_theta": theta,
        "rope_scaling": None,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
    } | more


# fmt: off
def llada():
    config = dict(
        architectures=["LLaDAModelLM"], model_type="llada", d_model=4096, n_layers=32, n_heads=32,
        n_kv_heads=32, mlp_hidden_size=12288, mlp_ratio=4, vocab_size=126464,
        embedding_size=126464, max_sequence_length=4096, activation_type="silu",
        block_type="llama", block_group_size=1, layer_norm_type="rms", rms_norm_eps=1e-5,
        layer_norm_with_affine=True, attention_layer_norm=False,
        attention_layer_norm_with_affine=True, bias_for_layer_norm=False, include_bias=False,
        include_qkv_bias=False, input_emb_norm=False, multi_query_attention=None, alibi=False,
        alibi_bias_max=8.0, rope=True, rope_full_precision=True, rope_theta=500000.0,
        scale_logits=False, weight_tying=False, mask_token_id=126336, eos_token_id=126081,
        attention_dropout=0.0, embedding_dropout=0.0, residual_dropout=0.0, flash_attention=False,
        init_device="meta", init_fn="mitchell", init_std=0.02, precision="amp_bf16",
        pad_token_id=126081, use_cache=False,
    )
    square, wide, table = (4096, 4096), (12288, 4096), (126464, 4096)
    block = weights(
        attn_norm=(4096,), q_proj=square, k_proj=square, v_proj=square, attn_out=square,
        ff_norm=(4096,), ff_proj=wide, up_proj=wide, ff_out=(4096, 12288),
    )
    body = weights(wte=table, ln_f=(4096,), ff_out=table) | numbered("blocks", [block] * 32)
    names = {
        "GSAI-ML/LLaDA-8B-Instruct": INDEX,
        "GSAI-ML/LLaDA-8B-Base": QUOTED,
        "GSAI-ML/LLaDA-1.5": BASE,
    }
    tensors = under("model.transformer", body)
    generation = {"_from_model_config": True, "eos_token_id": 126081, "use_cache": False}
    total = 16_031_162_368 // 2
    return Release(names, "llada", config, tensors, 291, total, 126336, (126081,), generation)


def llada_moe():
    config = sizes(
        "LLaDAMoEModel", 157184, 2048, 16, 16, 16, 8192, 50000, model_type="llada",
        dense_intermediate_size=8192, expert_intermediate_size=1024, num_experts=64,
        num_experts_per_tok=8, moe_layer_freq=[1] * 16, norm_topk_prob=None, qk_layernorm=True,
        shared_expert_intermediate_size=None, rms_norm_eps=1e-5, eos_token_id=156892,
    )
    attend = attention(2048, 2048, 2048, norm=128)
    tensors = decoder(157184, 2048, 16, attend, experts(2048, 1024, 64))
    names = {f"inclusionAI/LLaDA-MoE-7B-A1B-{kind}": QUOTED for kind in ("Base", "Instruct")}
    return Release(names, "llada_moe", config, tensors, None, 7_356_880_896, 156895, (156892,))


def qwen2_7b(names, family, architecture, context, mask, end, generation, **more):
    config = sizes(
        architecture, 152064, 3584, 28, 28, 4, context, 1e6, intermediate_size=18944,
        sliding_window=None, use_sliding_window=False, max_window_layers=28, eos_token_id=end,
        **more,
    )
    tensors = decoder(152064, 3584, 28, attention(3584, 3584, 512, bias=True), mlp(3584, 18944))
    ends = tuple(sorted({151643, end}))
    return Release(names, family, config, tensors, 339, 15_231_233_024 // 2, mask, ends, generation)


def sdar(name, source, hidden, width, layers, heads, count, parameters):
    # The copies that we read add `block_size` 4 and the mask id, for training. The authors' own
    # repository also has the file without them, which is the harder case.
    config = sizes(
        "SDARForCausalLM", 151936, hidden, layers, heads, 8, 32768, 1000000, model_type="sdar",
        intermediate_size=width, head_dim=128, attention_bias=False, sliding_window=None,
        use_sliding_window=False, max_window_layers=layers, eos_token_id=151643,
        attn_implementation="flex_attention", debug=False, ep_size=1, fuse_cross_entropy=True,
        micro_forward=False, skip_checkpoint=False, use_deepep=False,
    )
    attend = attention(hidden, heads * 128, 1024, norm=128)
    tensors = decoder(151936, hidden, layers, attend, mlp(hidden, width))
    names = {f"JetLM/{name}": source, f"JetLM/{name}-b32": BASE}
    return Release(names, "sdar", config, tensors, count, parameters, *SDAR_IDS)


def sdar_moe():
    config = sizes(
        "SDARMoeForCausalLM", 151936, 2048, 48, 32, 4, 32768, 1e6, model_type="sdar_moe",
        intermediate_size=6144, moe_intermediate_size=768, head_dim=128, num_experts=128,
        num_experts_per_tok=8, norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=[],
        attention_bias=False, sliding_window=None, use_sliding_window=False, eos_token_id=151643,
    )
    attend = attention(2048, 4096, 512, norm=128)
    tensors = decoder(151936, 2048, 48, attend, experts(2048, 768, 128))
    names = {"JetLM/SDAR-30B-A3B-Chat": INDEX, "JetLM/SDAR-30B-A3B-Sci": BASE}
    names["JetLM/SDAR-30B-A3B-Chat-b32"] = BASE
    return Release(names, "sdar_moe", config, tensors, 18867, 61_064_245_248 // 2, *SDAR_IDS)


def llada2(names, family, hidden, dense, width, layers, heads, context, count, parameters):
    config = sizes(
        "LLaDA2MoeModelLM", 157184, hidden, layers, heads, 4, context, 600000,
        model_type="llada2_moe", intermediate_size=dense, moe_intermediate_size=width,
        head_dim=128, partial_rotary_factor=0.5, rotary_dim=64, first_k_dense_replace=1,
        num_experts=256, num_experts_per_tok=8, num_shared_experts=1, n_group=8, topk_group=4,
        routed_scaling_factor=2.5, score_function="sigmoid", router_dtype="fp32",
        moe_router_enable_expert_bias=True, norm_topk_prob=True, norm_head=False,
        norm_softmax=False, use_bias=False, use_qkv_bias=False, use_qk_norm=True, use_rmsnorm=True,
        using_split_qkv_in_self_attention=False, sliding_window=4096, use_sliding_window=False,
        max_window_layers=28,
    )
    shared = norms(hidden) | under("attention", weights(
        query_key_value=((heads + 8) * 128, hidden), dense=(hidden, heads * 128),
        query_layernorm=(128,), key_layernorm=(128,),
    ))
    routed = experts(hidden, width, 256) | under("shared_experts", mlp(hidden, width))
    feeds = [mlp(hidden, dense)] + [routed | {"gate.expert_bias": (256,)}] * (layers - 1)
    body = numbered("layers", [shared | under("mlp", feed) for feed in feeds])
    body |= weights(word_embeddings=(157184, hidden), norm=(hidden,))
    tensors = under("model", body) | weights(lm_head=(157184, hidden))
    return Release(names, family, config, tensors, count, parameters, 156895, (156892,))


def llada2_2():
    """LLaDA2.0-flash's sizes, which add up to the count that is reported for this release too."""
    sizes = *FLASH[:5], 131072, *FLASH[6:]
    release = llada2({"inclusionAI/LLaDA2.2-flash": QUOTED}, "llada2_2", *sizes)
    own = dict(expert_capacity=48, block_size=32, delete_token_id=156930, split_token_id=156931)
    return replace(release, config=release.config | own, ends=(156892, 156900))


def stable_diffcoder():
    config = sizes(
        "StableDiffcoderForCausalLM", 155136, 4096, 32, 32, 8, 8192, 500000.0, model_type="llama",
        intermediate_size=14336, attention_bias=False, mlp_bias=False, eos_token_id=2,
    )
    tensors = decoder(155136, 4096, 32, attention(4096, 4096, 1024), mlp(4096, 14336))
    names = {f"ByteDance-Seed/Stable-DiffCoder-8B-{kind}": BASE for kind in ("Base", "Instruct")}
    return Release(names, "stable_diffcoder", config, tensors, None, 8_250_462_208, 5, (2,))


def a2d(kind):
    # The count and the context are Qwen3-0.6B's. `mask_token_id` stands in for the tokenizer's.
    config = sizes(
        "A2DQwen3LMHeadModel", 151936, 1024, 28, 16, 8, 40960, 1000000, model_type="a2d-qwen3",
        intermediate_size=3072, head_dim=128, tie_word_embeddings=True, mask_token_id=151669,
    )
    attend = attention(1024, 2048, 1024, norm=128)
    tensors = decoder(151936, 1024, 28, attend, mlp(1024, 3072), head=False)
    names = {f"dllm-hub/Qwen3-0.6B-diffusion-{kind}-v0.1": QUOTED}
    return Release(names, f"a2d_qwen3_{kind}", config, tensors, 310, 596_049_920, 151669, ())


def nemotron(names, hidden, width, layers, theta, count, parameters, *, factor=16.0, end=11):
    """The tensor counts and totals of the 3B and the 14B are from audits of their headers."""
    rope = dict(
        rope_type="yarn", rope_theta=theta, factor=factor, original_max_position_embeddings=16384,
        beta_fast=32.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1,
    )
    config = sizes(
        "NemotronLabsDiffusionModel", 131072, hidden, layers, 32, 8, int(16384 * factor), None,
        model_type="nemotron_labs_diffusion", intermediate_size=width, head_dim=128,
        rms_norm_eps=1e-5, rope_parameters=rope, block_size=32, mask_token_id=100, bos_token_id=1,
        eos_token_id=end, dlm_paradigm="bidirectional", ar_loss_weight=1.0, dlm_loss_weight=None,
        dp_varying_mask_ratio=False, attention_bias=False, mlp_bias=False, sliding_window=None,
        attn_implementation="sdpa", use_cache=False,
    )
    tensors = decoder(131072, hidden, layers, attention(hidden, 4096, 1024), mlp(hidden, width))
    tensors = {
        name.replace("model.", "encoder.").replace("lm_head", "diffusion_head"): shape
        for name, shape in tensors.items()
    }
    names = {f"nvidia/Nemotron-Labs-Diffusion-{size}": source for size, source in names.items()}
    return Release(names, "nemotron", config, tensors, count, parameters, 100, (end,))


def dflash(architecture, vocab, hidden, width, layers, block, mask, taps, parameters):
    """A drafter, and its target: a config and tensors for each, and the drafter's total."""
    target_norm = 128 if architecture == "Qwen3ForCausalLM" else None
    target_width, tied = 14336 if target_norm is None else width, hidden == 2560
    target = sizes(
        architecture, vocab, hidden, layers, 32, 8, 40960, 1e6, intermediate_size=target_width,
        head_dim=128, tie_word_embeddings=tied,
    )
    attend = attention(hidden, 4096, 1024, norm=target_norm)
    feed = mlp(hidden, target_width)
    target_tensors = decoder(vocab, hidden, layers, attend, feed, head=not tied)
    config = sizes(
        "DFlashDraftModel", vocab, hidden, 5, 32, 8, 40960, 1000000, model_type="qwen3",
        intermediate_size=width, head_dim=128, block_size=block, num_target_layers=layers,
        dflash_config=dict(mask_token_id=mask, target_layer_ids=taps), attention_bias=False,
        layer_types=["full_attention"] * 5, max_window_layers=5, sliding_window=None,
        use_sliding_window=False, bos_token_id=151643, eos_token_id=151645, use_cache=True,
    )
    layer = norms(hidden) | under("self_attn", attention(hidden, 4096, 1024, norm=128))
    tensors = numbered("layers", [layer | under("mlp", mlp(hidden, width))] * 5)
    tensors |= weights(fc=(hidden, 5 * hidden), hidden_norm=(hidden,), norm=(hidden,))
    return target, target_tensors, config, tensors, parameters


def gemma_layer(kind):
    slides = kind == "sliding_attention"
    size, key_heads = (256, 8) if slides else (512, 2)
    attend = attention(2816, 16 * size, key_heads * size, norm=size)
    if not slides:
        del attend["v_proj.weight"]
    more_norms = ("pre_feedforward_layernorm", "pre_feedforward_layernorm_2")
    more_norms += tuple(f"post_feedforward_layernorm{end}" for end in ("", "_1", "_2"))
    return {
        **norms(2816), **weights(**dict.fromkeys(more_norms, (2816,))),
        **under("self_attn", attend), **under("mlp", mlp(2816, 2112)), "layer_scalar": (1,),
        "router.proj.weight": (128, 2816), "router.scale": (2816,),
        "router.per_expert_scale": (128,),
        "experts.gate_up_proj": (128, 1408, 2816), "experts.down_proj": (128, 2816, 704),
    }


def gemma_vision():
    """Its `vision_config`, which is Gemma 4's, and the tensors of its tower and projection."""
    config = dict(
        model_type="gemma4_vision", hidden_size=1152, intermediate_size=4304, num_hidden_layers=27,
        num_attention_heads=16, num_key_value_heads=16, head_dim=72, global_head_dim=72,
        patch_size=16, pooling_kernel_size=3, position_embedding_size=10240, standardize=True,
        rope_parameters=dict(rope_type="default", rope_theta=100.0), use_clipped_linears=False,
    )
    matrices = under("self_attn", attention(1152, 1152, 1152)) | under("mlp", mlp(1152, 4304))
    layer = {name.replace(".weight", ".linear.weight"): shape for name, shape in matrices.items()}
    layer |= norms(1152) | under("self_attn", weights(q_norm=(72,), k_norm=(72,)))
    layer |= weights(pre_feedforward_layernorm=(1152,), post_feedforward_layernorm=(1152,))
    tower = numbered("encoder.layers", [layer] * 27) | dict(std_bias=(1152,), std_scale=(1152,))
    patches = weights(input_proj=(1152, 768)) | dict(position_embedding_table=(2, 10240, 1152))
    tensors = under("vision_tower", tower | under("patch_embedder", patches))
    tensors["embed_vision.embedding_projection.weight"] = 2816, 1152
    return config, under("model.encoder", tensors)


def diffusion_gemma():
    """Its tensors, as public audits of its shard headers give them."""
    vision, vision_tensors = gemma_vision()
    kinds = (["sliding_attention"] * 5 + ["full_attention"]) * 5
    rope = dict(
        sliding_attention=dict(rope_type="default", rope_theta=1e4),
        full_attention=dict(rope_type="proportional", rope_theta=1e6, partial_rotary_factor=0.25),
    )
    text = dict(
        vocab_size=262144, hidden_size=2816, intermediate_size=2112, num_hidden_layers=30,
        num_attention_heads=16, num_key_value_heads=8, head_dim=256, global_head_dim=512,
        num_global_key_value_heads=2, layer_types=kinds, sliding_window=1024, num_experts=128,
        top_k_experts=8, moe_intermediate_size=704, max_position_embeddings=262144,
        rope_parameters=rope, hidden_activation="gelu_pytorch_tanh", attention_bias=False,
        rms_norm_eps=1e-6, final_logit_softcapping=30.0, tie_word_embeddings=True,
        use_bidirectional_attention="vision", eos_token_id=1,
    )
    config = dict(
        architectures=["DiffusionGemmaForBlockDiffusion"], model_type="diffusion_gemma",
        canvas_length=256, tie_word_embeddings=True, text_config=text, vision_config=vision,
    )
    generation = dict(
        max_denoising_steps=48, t_max=0.8, t_min=0.4, confidence_threshold=0.005,
        stability_threshold=1, eos_token_id=[1, 106, 50], max_new_tokens=256, pad_token_id=0,
        sampler_config=dict(_cls_name="EntropyBoundSamplerConfig", entropy_bound=0.1),
    )
    body = weights(embed_tokens=(262144, 2816), norm=(2816,))
    body |= under("self_conditioning", weights(pre_norm=(2816,)) | mlp(2816, 2112))
    tensors = under("model.decoder", body | numbered("layers", map(gemma_layer, kinds)))
    tensors |= numbered("model.encoder.language_model.layers", [{"layer_scalar": (1,)}] * 30)
    return Release(
        {"google/diffusiongemma-26B-A4B-it": QUOTED}, "diffusion_gemma", config,
        tensors | vision_tensors, 1047, 25_823_781_228, None, (1, 50, 106), generation,
    )


QWEN_SAMPLES = dict(do_sample=True, eos_token_id=[151645, 151643], top_k=20)
SDAR_IDS = 151669, (151643, 151645), QWEN_SAMPLES | dict(temperature=0.6, top_p=0.95)
FAST_DLLM_GENERATION = QWEN_SAMPLES | dict(temperature=0.7, top_p=0.8, repetition_penalty=1.05)
DREAM_GENERATION = dict(
    _from_model_config=True, alg="origin", alg_temp=None, eos_token_id=151643, eps=0.001,
    mask_token_id=None, output_history=False, steps=512, top_k=None, top_p=None,
)
DREAMS = {
    "Dream-org/Dream-v0-Instruct-7B": INDEX,
    "Dream-org/Dream-v0-Base-7B": BASE,
    "Dream-org/Dream-Coder-v0-Instruct-7B": BASE,
    "apple/DiffuCoder-7B-Base": BASE,
    "apple/DiffuCoder-7B-Instruct": BASE,
    "apple/DiffuCoder-7B-cpGRPO": BASE,
}
MINI = 2048, 5120, 512, 20, 16, 32768, 14813, 32_511_286_784 // 2
# The config is from github.com/inclusionAI/dFactory. The count is that of Ling-flash-2.0, its base.
FLASH = 4096, 9216, 1024, 32, 32, 16384, None, 102_889_705_216

RELEASES = [
    llada(),
    llada_moe(),
    qwen2_7b(
        DREAMS, "dream", "DreamModel", 131072, 151666, 151643, DREAM_GENERATION, model_type="Dream",
        mask_token_id=151666, use_mrope=False,
    ),
    qwen2_7b(
        {"Efficient-Large-Model/Fast_dLLM_v2_7B": INDEX}, "fast_dllm_v2",
        "Fast_dLLM_QwenForCausalLM", 32768, 151665, 151645, FAST_DLLM_GENERATION,
        model_type="Fast_dLLM_Qwen", conplemenrary_mask=True, bd_size=32,
        layer_types=["full_attention"] * 28,
    ),
    sdar("SDAR-1.7B-Chat", CONFIG, 2048, 6144, 28, 16, None, 2_031_739_904),
    sdar("SDAR-4B-Chat", INDEX, 2560, 9728, 36, 32, 399, 8_822_848_512 // 2),
    sdar("SDAR-8B-Chat", INDEX, 4096, 12288, 36, 32, 399, 16_381_470_720 // 2),
    sdar_moe(),
    llada2({"inclusionAI/LLaDA2.0-mini": INDEX}, "llada2", *MINI),
    llada2({"inclusionAI/LLaDA2.1-mini": INDEX}, "llada2_1", *MINI),
    llada2({"inclusionAI/LLaDA2.0-flash": CONFIG}, "llada2", *FLASH),
    llada2({"inclusionAI/LLaDA2.1-flash": BASE}, "llada2_1", *FLASH),
    llada2_2(),
    stable_diffcoder(),
    a2d("mdlm"),
    a2d("bd3lm"),
    nemotron({"3B": QUOTED}, 3072, 9216, 26, 1e6, 237, 3_831_659_520),
    nemotron({"3B-Base": QUOTED}, 3072, 9216, 26, 1e6, 237, 3_831_659_520, factor=0.25, end=2),
    # Its config is quoted whole. The count is that of Ministral-3-8B's text model, its base.
    nemotron({"8B": QUOTED}, 4096, 14336, 34, 1e6, None, 8_489_553_920),
    nemotron({"14B": QUOTED}, 5120, 16384, 40, 1e9, 363, 13_506_073_600),
    diffusion_gemma(),
]

# All are QUOTED, with 58 tensors. The third's total is that of a drafter trained at its sizes.
_QWEN_DRAFTER = 36, 16, 151669, [1, 9, 17, 25, 33]
DRAFTERS = {
    "z-lab/Qwen3-4B-DFlash-b16": dflash(
        "Qwen3ForCausalLM", 151936, 2560, 9728, *_QWEN_DRAFTER, 537_427_200
    ),
    "z-lab/Qwen3-8B-DFlash-b16": dflash(
        "Qwen3ForCausalLM", 151936, 4096, 12288, *_QWEN_DRAFTER, 1_048_626_432
    ),
    "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat": dflash(
        "LlamaForCausalLM", 128256, 4096, 12288, 32, 10, 128002, [1, 8, 15, 22, 29], 1_048_626_432
    ),
}

# What a job with no options gets: temperature, top_k, top_p and block_size; then the context.
# A comment names the source of the sampling. Contexts are config.json's, unless it says otherwise.
SETTINGS = {
    # generate.py and chat.py of github.com/ML-GSAI/LLaDA, whose evaluation also runs LLaDA-MoE.
    "GSAI-ML/LLaDA-8B-Instruct": (0, 0, 1, 32, 4096),
    "GSAI-ML/LLaDA-8B-Base": (0, 0, 1, 32, 4096),
    "GSAI-ML/LLaDA-1.5": (0, 0, 1, 32, 4096),
    # The benchmarks of github.com/inclusionAI/dInfer. Its model card was not at hand.
    "inclusionAI/LLaDA-MoE-7B-A1B-Base": (0, 0, 1, 32, 8192),
    "inclusionAI/LLaDA-MoE-7B-A1B-Instruct": (0, 0, 1, 32, 8192),
    # The README of github.com/DreamLM/Dream, which also gives the context.
    "Dream-org/Dream-v0-Instruct-7B": (0.2, 0, 0.95, 32, 2048),
    "Dream-org/Dream-v0-Base-7B": (0.2, 0, 0.95, 32, 2048),
    # The README of github.com/DreamLM/Dream-Coder. It states no context, so this is Dream's.
    "Dream-org/Dream-Coder-v0-Instruct-7B": (0.1, 0, 0.95, 32, 2048),
    # The README and inference_demo.py of github.com/apple/ml-diffucoder. Dream's context again.
    "apple/DiffuCoder-7B-Base": (0.2, 0, 0.95, 32, 2048),
    "apple/DiffuCoder-7B-Instruct": (0.3, 0, 0.95, 32, 2048),
    "apple/DiffuCoder-7B-cpGRPO": (0.4, 0, 0.95, 32, 2048),
    # Its generation_config.json.
    "Efficient-Large-Model/Fast_dLLM_v2_7B": (0.7, 20, 0.8, 32, 32768),
    # Their generation_config.json. The README of github.com/JetAstra/SDAR gives the block sizes.
    **{
        f"JetLM/SDAR-{size}-Chat{suffix}": (0.6, 20, 0.95, block, 32768)
        for size in ("1.7B", "4B", "8B", "30B-A3B")
        for suffix, block in (("", 4), ("-b32", 32))
    },
    "JetLM/SDAR-30B-A3B-Sci": (0.6, 20, 0.95, 4, 32768),
    # The model cards of the two minis.
    "inclusionAI/LLaDA2.0-mini": (0, 0, 1, 32, 32768),
    "inclusionAI/LLaDA2.1-mini": (0, 0, 1, 32, 32768),
    "inclusionAI/LLaDA2.0-flash": (0, 0, 1, 32, 16384),
    "inclusionAI/LLaDA2.1-flash": (0, 0, 1, 32, 16384),
    # The defaults of `generate`, in a public copy of its modeling code.
    "inclusionAI/LLaDA2.2-flash": (0, 0, 1, 32, 131072),
    # The README of github.com/ByteDance-Seed/Stable-DiffCoder.
    "ByteDance-Seed/Stable-DiffCoder-8B-Base": (0, 0, 1, 4, 8192),
    "ByteDance-Seed/Stable-DiffCoder-8B-Instruct": (0, 0, 1, 4, 8192),
    # The samplers, and examples/a2d/README.md, of github.com/ZHZisZZ/dllm.
    "dllm-hub/Qwen3-0.6B-diffusion-mdlm-v0.1": (0, 0, 1, 32, 40960),
    "dllm-hub/Qwen3-0.6B-diffusion-bd3lm-v0.1": (0, 0, 1, 32, 40960),
    # The defaults of the three generation functions in NVIDIA's modeling code.
    **{f"nvidia/Nemotron-Labs-Diffusion-{n}B": (0, 0, 1, 32, 262144) for n in (3, 8, 14)},
    "nvidia/Nemotron-Labs-Diffusion-3B-Base": (0, 0, 1, 32, 4096),
    # transformers, which draws from the unfiltered logits at the schedule's temperature.
    "google/diffusiongemma-26B-A4B-it": (1, 0, 1, 256, 262144),
}
# fmt: on
