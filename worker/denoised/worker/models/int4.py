"""Reading the matrices of 4-bit checkpoints: modelopt's NVFP4, and compressed-tensors' two formats.

The tensors say which matrices are in 4 bits. The config's `ignore` list is not read.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

from denoised.worker.errors import LoadError
from denoised.worker.kernels.reference.fp8 import FP8
from denoised.worker.kernels.reference.int4 import Int4Scheme, Int4Tensor, unpack
from denoised.worker.models.config import Config

if TYPE_CHECKING:
    from denoised.worker.models.weights import Weights

COMPRESSED_FORMATS = ("nvfp4-pack-quantized", "pack-quantized")
# Scales for rounding activations and the KV cache, which stay in the model's type here.
UNUSED = r"\.(input_scale|input_global_scale|k_scale|v_scale)$"
_NVFP4 = Int4Scheme("nvfp4", 16)


@dataclass(frozen=True)
class Int4Format:
    """What a checkpoint's config says of its 4-bit matrices."""

    method: Literal["modelopt", "compressed-tensors"]
    schemes: tuple[Int4Scheme, ...]  # each matrix has one of these


def read_modelopt(stored: Config) -> Int4Format:
    """Read a `quantization_config` of modelopt's. Raises LoadError."""
    stored.get("quant_algo")
    stored.require(quant_algo="NVFP4", group_size=16)
    for group in stored.get("config_groups", {}).values():
        _scheme(Config(group["weights"]), nvfp4=True)
    return Int4Format("modelopt", (_NVFP4,))


def read_compressed(stored: Config) -> Int4Format:
    """Read a `quantization_config` whose format is in `COMPRESSED_FORMATS`. Raises LoadError."""
    stored.require(transform_config={}, sparsity_config={})
    nvfp4, groups = stored.get("format").startswith("nvfp4"), stored.get("config_groups").values()
    schemes = dict.fromkeys(_scheme(Config(group["weights"]), nvfp4) for group in groups)
    if not schemes:
        raise LoadError("config.json has no config_groups in its quantization_config.")
    return Int4Format("compressed-tensors", tuple(schemes))


def _scheme(weights: Config, nvfp4: bool) -> Int4Scheme:
    weights.require(num_bits=4, type="float" if nvfp4 else "int")
    if weights.get("actorder", None) not in (None, False, "weight", "static"):
        weights.require(actorder=None)  # the others scatter a group over the row
    if nvfp4:
        weights.require(group_size=16, symmetric=True, strategy="tensor_group")
        return _NVFP4
    weights.require(strategy="group")
    if (group := weights.size("group_size")) % 16:
        raise LoadError(f"config.json has group_size = {group}; it must be a multiple of 16.")
    return Int4Scheme("symmetric" if weights.flag("symmetric", True) else "asymmetric", group)


def is_int4(weights: "Weights", module: str) -> bool:
    names = (f"{module}.weight_scale", f"{module}.weight_packed")
    return weights.quantization.int4 is not None and any(map(weights.shape, names))


def read_int4(weights: "Weights", module: str, rows: int, inputs: int) -> Int4Tensor:
    """Check a module's tensors, and return its matrix as views of the file."""
    stored = weights.quantization.int4
    assert stored is not None
    for name in ("weight_g_idx", "pre_quant_scale"):
        if weights.shape(f"{module}.{name}") is not None:
            raise LoadError(f"{module} has the tensor {name}, which is not implemented.")
    if inputs % 8:
        raise LoadError(f"{module} has {inputs} inputs. In 4 bits, they must be a multiple of 8.")
    if stored.schemes == (_NVFP4,):
        return _read_nvfp4(weights, module, rows, inputs, stored.method == "modelopt")
    return _read_integers(weights, module, rows, inputs, stored.schemes)


def _read_nvfp4(
    weights: "Weights", module: str, rows: int, inputs: int, modelopt: bool
) -> Int4Tensor:
    name = f"{module}.weight" if modelopt else f"{module}.weight_packed"
    codes = weights.read(name, rows, inputs // 2, dtypes=(torch.uint8,))
    scales = weights.read(f"{module}.weight_scale", rows, -(-inputs // 16), dtypes=(FP8,))
    if modelopt:
        overall = _read_scalar(weights, f"{module}.weight_scale_2")
    else:
        overall = 1 / _read_scalar(weights, f"{module}.weight_global_scale")
    # One for each row, since the matrices that are joined may each have their own.
    return Int4Tensor(_NVFP4, codes, scales, row_scales=overall.expand(rows))


def _read_scalar(weights: "Weights", name: str) -> Tensor:
    shape = (1,) if weights.shape(name) else ()
    return weights.read(name, *shape, dtypes=(torch.float32,))


def _read_integers(
    weights: "Weights", module: str, rows: int, inputs: int, schemes: tuple[Int4Scheme, ...]
) -> Int4Tensor:
    def read_words(name: str, *shape: int) -> Tensor:
        return weights.read(f"{module}.{name}", *shape, dtypes=(torch.int32,))

    def fits(scheme: Int4Scheme) -> tuple[bool, bool]:
        same_groups = weights.shape(f"{module}.weight_scale") == (rows, -(-inputs // scheme.group))
        has_zeros = weights.shape(f"{module}.weight_zero_point") is not None
        return same_groups, has_zeros == (scheme.kind == "asymmetric")

    scheme = max(schemes, key=fits)  # if none fits, reading says what is wrong
    groups, zeros = -(-inputs // scheme.group), None
    weights.skip(f"{module}.weight_shape")
    codes = read_words("weight_packed", rows, inputs // 8).view(torch.uint8)
    floats = torch.bfloat16, torch.float16, torch.float32
    scales = weights.read(f"{module}.weight_scale", rows, groups, dtypes=floats)
    if scheme.kind == "asymmetric":  # zero points are packed down the rows
        words = read_words("weight_zero_point", -(-rows // 8), groups)
        zeros = unpack(words.T.flatten().view(torch.uint8)).view(groups, -1).T[:rows]
    return Int4Tensor(scheme, codes, scales, zeros)
