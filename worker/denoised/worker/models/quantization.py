"""Which matrices are held in FP8: those that a checkpoint stores so, or all, if asked."""

from dataclasses import dataclass

from denoised.worker.errors import LoadError
from denoised.worker.models.config import Config


@dataclass(frozen=True)
class Quantization:
    native: bool = False  # the device multiplies FP8; otherwise stored FP8 is widened
    asked: bool = False  # round the matrices that are not FP8 already
    stored: bool = False  # the checkpoint announces FP8 matrices
    block: tuple[int, int] | None = None  # rows and columns under one stored scale


def read_quantization(config: Config, *, native: bool, asked: bool) -> Quantization:
    """Accepts the `fp8` method and the FP8 schemes of `compressed-tensors`."""
    stored = Config(config.get("quantization_config", {}))
    if not stored.values:
        return Quantization(native, asked)
    method = stored.get("quant_method", None)
    if method == "fp8":
        stored.require(fmt="e4m3")
        block = stored.get("weight_block_size", None)
    elif method == "compressed-tensors":
        stored.require(format="float-quantized", kv_cache_scheme=None, transform_config={})
        block = None
        for group in stored.get("config_groups").values():
            weights = Config(group["weights"])
            weights.require(type="float", num_bits=8, symmetric=True, group_size=None)
            block = weights.get("block_structure", block)
    else:
        raise LoadError(
            f"config.json sets quantization_config to {method!r}, which is not implemented. "
            "Of quantized checkpoints, only FP8 ones load."
        )
    return Quantization(native, asked, stored=True, block=block and (block[0], block[1]))
