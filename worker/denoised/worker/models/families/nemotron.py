"""Nemotron-Labs-Diffusion: Llama's network with YaRN, trained both causally and as a denoiser."""

from dataclasses import replace

from denoised.worker.models.architecture import Architecture, QueryScaling
from denoised.worker.models.config import Config
from denoised.worker.models.families import FAMILIES, Family, masked_defaults
from denoised.worker.models.families.llama import llama


def nemotron(config: Config) -> Architecture:
    config = config.with_defaults(rms_norm_eps=1e-5, head_dim=128)
    config.require(dlm_paradigm="bidirectional", sliding_window=None)
    config.allow("ar_loss_weight", "dlm_loss_weight", "dp_varying_mask_ratio")  # for training
    rope, scaling = Config(config.get(config.rope_key, {})), None
    if rope.get("llama_4_scaling_beta", 0):
        beta = rope.number("llama_4_scaling_beta")
        scaling = QueryScaling(beta, rope.size("original_max_position_embeddings"))
    renames = (("model.", "encoder."), ("lm_head", "diffusion_head"))
    return replace(llama(config), query_scaling=scaling, renames=renames)


NEMOTRON = Family(
    "NemotronLabsDiffusionModel",
    nemotron,
    "tri_mode",
    masked_defaults(32, 0.9),
    configured={"block_size": "block_size"},
    mask=100,
    ends=("<|im_end|>",),
    drafting_adapter="linear_spec_lora",
)
FAMILIES.register("nemotron", NEMOTRON)
