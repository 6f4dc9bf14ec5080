"""Released models' shapes, with seeded random weights that are made on the device as needed."""

import json
import tempfile
import zlib
from dataclasses import replace
from pathlib import Path

import torch
import transformers as hf

from benchmarks import as_llada
from denoised.worker.config.options import EngineOptions
from denoised.worker.engine.load import load_core
from tests.support import in_4_bits, released

DEVICE = "cuda"
LLADA_MASK, SDAR_MASK = 126336, 151669
LLADA_8B = {
    "vocab_size": 126464,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500_000.0},
}
SDAR_8B = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 32768,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
DIFFUSION_GEMMA = {
    "vocab_size": 262144,
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "global_head_dim": 512,
    "num_global_key_value_heads": 2,
    "sliding_window": 1024,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
_FP8_BLOCK, _FP8_SCALE = 128, 2**-12
_NVFP4_SCALE = 0.007  # makes those weights as large as the others


def llada_8b(layers=32):
    config = hf.LlamaConfig(**LLADA_8B, num_hidden_layers=layers)
    config.is_causal = False
    return Shape(
        hf.LlamaForCausalLM, config, as_llada.config(config, LLADA_MASK), as_llada.tensor_name
    )


def sdar_8b(layers=36):
    config = hf.Qwen3Config(**SDAR_8B, num_hidden_layers=layers, eos_token_id=2)
    own = {"architectures": ["SDARForCausalLM"], "block_size": 4, "mask_token_id": SDAR_MASK}
    return Shape(hf.Qwen3ForCausalLM, config, config.to_dict() | own, str)


def diffusion_gemma(layers=30):
    text = DIFFUSION_GEMMA | {"num_hidden_layers": layers}
    vision = {"model_type": "gemma4_vision", "num_hidden_layers": 1}  # never run
    config = hf.DiffusionGemmaConfig(text_config=text, vision_config=vision, canvas_length=256)
    ours = config.to_dict() | {"architectures": ["DiffusionGemmaForBlockDiffusion"]}
    return Shape(hf.DiffusionGemmaForBlockDiffusion, config, ours, str)


class Shape:
    """A source of weights for our engine, and the same weights in transformers' model."""

    def __init__(self, peer_class, peer_config, config, rename):
        self._peer_class, self._peer_config = peer_class, peer_config
        self.config, self._rename = config, rename
        stored = self._empty_peer().state_dict()
        self.shapes = {rename(name): tuple(tensor.shape) for name, tensor in stored.items()}

    def in_fp8_blocks(self):
        """From now on, LLaDA's layers read as from a checkpoint in FP8 with block scales."""
        for name, shape in list(self.shapes.items()):
            if len(shape) == 2 and ".blocks." in name:
                self.shapes[f"{name}_scale_inv"] = tuple(-(-side // _FP8_BLOCK) for side in shape)
        method = {"quant_method": "fp8", "weight_block_size": [_FP8_BLOCK] * 2}
        self.config = self.config | {"quantization_config": method}
        return self

    def in_nvfp4(self):
        """From now on, DiffusionGemma's experts read as from nvidia's checkpoint in NVFP4."""
        plain = replace(released.diffusion_gemma(), config=self.config, tensors=self.shapes)
        stored = in_4_bits.as_nvidia(plain)
        self.config, self.shapes = stored.config, stored.tensors
        return self

    def read(self, name):
        shape, kind = self.shapes[name], {"device": DEVICE, "dtype": torch.bfloat16}
        if name.endswith("_scale_inv"):
            return torch.full(shape, _FP8_SCALE, **kind)
        if not shape:
            return torch.full(shape, _NVFP4_SCALE, device=DEVICE)
        if len(shape) == 1:
            # A weak attention keeps positions unlike each other, so they spread over the experts.
            weak = "post_attention_layernorm" in name
            return torch.full(shape, 0.1 if weak else 1.0, **kind)
        # Tied tensors get the same values.
        key = name.replace("encoder.language_model", "decoder")
        key = key.replace("lm_head", "model.decoder.embed_tokens")
        draw = {"generator": torch.Generator(DEVICE).manual_seed(zlib.crc32(key.encode()))}
        if (dtype := in_4_bits.dtype_of(name, self.shapes)) != torch.bfloat16:
            span = (0, 256) if dtype == torch.uint8 else (0x30, 0x3D)  # codes, or scales near 1
            return torch.randint(*span, shape, device=DEVICE, dtype=torch.uint8, **draw).view(dtype)
        weight = torch.empty(shape, **kind).normal_(0, 0.02, **draw)
        if f"{name}_scale_inv" in self.shapes:
            return (weight / _FP8_SCALE).clamp(-448, 448).to(torch.float8_e4m3fn)
        return weight

    def core(self, **options):
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "config.json").write_text(json.dumps(self.config))
            options = {"device": DEVICE, "dtype": "bfloat16"} | options
            return load_core(EngineOptions(model=folder, **options), self)

    def peer(self):
        # Built on the device, DiffusionGemma would hold its weights twice until they are tied.
        model = self._empty_peer()
        for tensor in (*model.parameters(), *model.buffers()):
            real = torch.empty_like(tensor, device=DEVICE)
            kept = torch.nn.Parameter(real) if isinstance(tensor, torch.nn.Parameter) else real
            torch.utils.swap_tensors(tensor, kept)
        model.initialize_weights()  # for the buffers that no checkpoint holds
        for name, tensor in model.state_dict().items():
            tensor.copy_(self.read(self._rename(name)))
        return model.eval()

    def _empty_peer(self):
        with torch.device("meta"):
            return self._peer_class._from_config(self._peer_config, dtype=torch.bfloat16)
