"""A checkpoint's `config.json`, read so that nothing we do not implement slips through."""

from typing import Any

from denoised.worker.errors import LoadError
from denoised.worker.models.architecture import Llama3Scaling, Rotary

_REQUIRED: Any = object()


class Config:
    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        """A null counts as absent."""
        value = self.values.get(key)
        if value is None and default is _REQUIRED:
            raise LoadError(f"config.json lacks {key}.")
        return default if value is None else value

    def size(self, key: str, default: Any = _REQUIRED) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < 1:
            raise LoadError(f"config.json has {key} = {value!r}; it must be a positive integer.")
        return value

    def require(self, **implemented: Any) -> None:
        """Refuse each option that is set to anything but its implemented value."""
        for key, value in implemented.items():
            if self.get(key, value) != value:
                raise LoadError(
                    f"config.json sets {key} to {self.values[key]!r}, which is not implemented."
                )

    def rotary(self, head_size: int, theta: float = 10_000.0, share: float = 1.0) -> Rotary:
        """Older configs have `rope_theta` and `rope_scaling`; newer ones `rope_parameters`."""
        key = "rope_scaling" if self.get("rope_scaling", None) else "rope_parameters"
        rope = Config(self.values | self.get(key, {}))
        kind = rope.get("rope_type", Config(self.get(key, {})).get("type", "default"))
        theta, share = rope.get("rope_theta", theta), rope.get("partial_rotary_factor", share)
        if kind == "default":
            return Rotary(theta, int(head_size * share))
        if kind == "proportional" and rope.get("factor", 1) == 1:
            return Rotary(theta, head_size, share)
        if kind == "llama3":
            factors = (rope.get(name) for name in ("factor", "low_freq_factor", "high_freq_factor"))
            factor, low, high = factors
            context = rope.size("original_max_position_embeddings")
            scaling = Llama3Scaling(factor, low, high, context)
            return Rotary(theta, int(head_size * share), scaling=scaling)
        raise LoadError(f"config.json sets {key} of type {kind!r}, which is not implemented.")
