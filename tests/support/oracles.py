"""Tiny seeded models that transformers builds, saves and runs as our oracle."""

import torch
import transformers as hf

DECODER = {
    "vocab_size": 96,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "eos_token_id": 2,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CAUSAL = {
    "llama": lambda: hf.LlamaConfig(**DECODER),
    "llama-tied-biased": lambda: hf.LlamaConfig(
        **DECODER, tie_word_embeddings=True, attention_bias=True
    ),
    "llama3": lambda: hf.LlamaConfig(**DECODER, rope_parameters=dict(LLAMA3_ROPE)),
    "qwen2": lambda: hf.Qwen2Config(**DECODER),
    "qwen3": lambda: hf.Qwen3Config(**DECODER, head_dim=16),
}


def saved(model, folder, scale=0.2, embedding_scale=None):
    """Weights large enough that the output depends on all of them."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 and not name.endswith("bias"):
            tensor.uniform_(0.5, 1.5, generator=generator)
        else:
            embeds = "embed_tokens" in name or name == "lm_head.weight"
            tensor.normal_(0, (embeds and embedding_scale) or scale, generator=generator)
    model.save_pretrained(folder)
    return model.eval().requires_grad_(False)


def causal(kind, folder):
    return saved(hf.AutoModelForCausalLM.from_config(CAUSAL[kind]()), folder)


def gemma(folder, canvas_length=8, text=None, vision=None, **settings):
    usual_text = {
        "vocab_size": 128,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "global_head_dim": 16,
        "num_global_key_value_heads": 1,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 6,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 16,
        "max_position_embeddings": max(256, 2 * canvas_length),
    }
    usual_vision = {
        "model_type": "gemma4_vision",
        "hidden_size": 16,
        "intermediate_size": 16,
        "head_dim": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "position_embedding_size": 16,
    }
    config = hf.DiffusionGemmaConfig(
        text_config=usual_text | (text or {}),
        vision_config=usual_vision | (vision or {}),
        canvas_length=canvas_length,
        **settings,
    )
    # With larger matrices, self-conditioning multiplies rounding error at every step.
    return saved(hf.DiffusionGemmaForBlockDiffusion(config), folder, 0.1, embedding_scale=1.0)


def record_canvases(core, monkeypatch):
    """A list that gets each pass's last 8 tokens and its logits, capped as DiffusionGemma's are."""
    passes, forward = [], core.executor.runner.forward

    def record(batch, arrays):
        logits, inputs = forward(batch, arrays)
        passes.append((torch.tensor(batch.per_row[0, -8:]), 30 * (logits / 30).tanh()))
        return logits, inputs

    monkeypatch.setattr(core.executor.runner, "forward", record)
    return passes
