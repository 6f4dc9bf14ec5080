"""A checkpoint's quantization format, and whether this device keeps its matrices in that format.

`--quantize int8` and `int4` swap the kernels for ones that quantize the weights they are given.
"""

from dataclasses import dataclass, replace

from denoised.worker.errors import LoadError
from denoised.worker.kernels.platform import Platform
from denoised.worker.kernels.reference.int4 import OWN_SCHEME, Int4Scheme
from denoised.worker.models.config import Config
from denoised.worker.models.int4 import (
    COMPRESSED_FORMATS,
    Int4Format,
    read_compressed,
    read_modelopt,
)


@dataclass(frozen=True)
class Quantization:
    """Which matrices are held in FP8 or in 4 bits: those that are stored so, or all if asked."""

    asked: bool = False  # `--quantize fp8`: hold every matrix in FP8, with a scale for each output
    fp8_head: bool = False  # `--fp8-head`: and the head, which `asked` leaves out
    stored: bool = False  # the checkpoint has FP8 matrices
    block: tuple[int, int] | None = None  # the rows and columns that share a stored scale
    native: bool = False  # the device multiplies FP8; otherwise stored FP8 is dequantized
    int4: Int4Format | None = None  # the checkpoint has 4-bit matrices, which always stay so
    to_int4: bool = False  # `--quantize int4`
    rounds_inputs: bool = False  # 4-bit layers may round their inputs, as a CPU's fastest do

    @property
    def int4_schemes(self) -> tuple[Int4Scheme, ...]:
        return (self.int4.schemes if self.int4 else ()) + (OWN_SCHEME,) * self.to_int4

    @property
    def held_block(self) -> tuple[int, int] | None:
        """The block of the matrices that the kernels get. `--quantize fp8` replaces blocks."""
        return None if self.asked else self.block

    def for_platform(self, platform: Platform) -> "Quantization":
        """Set `native` from the self-tests' results. The reference FP8 kernels are too slow.

        Raises LoadError if FP8 was asked for and cannot run, or would run wrongly.
        """
        native = platform.tuned("fp8_linear", "fp8_experts")
        by_rows = (self.asked or self.stored) and self.held_block is None
        if native and (by_rows or self.fp8_head) and platform.row_fp8_fault:
            raise LoadError(platform.row_fp8_fault)
        if native or not (self.asked or self.fp8_head):
            return replace(self, native=native)
        flag = "--quantize fp8" if self.asked else "--fp8-head"
        if (
            failure := platform.checks["fp8_linear"].failure
            or platform.checks["fp8_experts"].failure
        ):
            raise LoadError(f"{flag} cannot be used, as a kernel failed its check: {failure}.")
        raise LoadError(
            f"{flag} needs bfloat16 on a CUDA device of compute capability 8.9 or more."
        )


def read_quantization(config: Config, *, asked: bool) -> Quantization:
    """Read `quantization_config`: FP8, NVFP4 or int4. Raises LoadError for anything else."""
    stored = Config(config.get("quantization_config", {}))
    if not stored.values:
        return Quantization(asked)
    method = stored.get("quant_method", None)
    if method == "modelopt":
        return Quantization(asked, int4=read_modelopt(stored))
    if method == "compressed-tensors" and stored.get("format", None) in COMPRESSED_FORMATS:
        return Quantization(asked, int4=read_compressed(stored))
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
            "Of quantized checkpoints, these load: FP8, modelopt's NVFP4, and "
            "compressed-tensors' NVFP4 and int4."
        )
    match block:
        case None:
            return Quantization(asked, stored=True)
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return Quantization(asked, stored=True, block=(rows, columns))
    raise LoadError(f"config.json has FP8 blocks of {block!r}, not two positive integers.")
