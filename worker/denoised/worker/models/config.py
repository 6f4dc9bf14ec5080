"""Reading a checkpoint's `config.json`, and refusing the options that we do not implement.

A key that we never read is refused if the checkpoint's own Python code reads it. That code is
parsed, and never run.
"""

import ast
import math
import re
import warnings
from collections.abc import Iterator
from typing import Any

from denoised.worker.errors import LoadError
from denoised.worker.models.architecture import Llama3Scaling, Mixture, Rotary, YarnScaling
from denoised.worker.models.checkpoint import Folder
from denoised.worker.models.quiet import quiet_transformers

_FILES = ("config.json", "generation_config.json")
_REQUIRED: Any = object()


class Config:
    """A config's values, with typed getters that raise LoadError and record the keys they read."""

    def __init__(self, values: dict[str, Any], file: str = "config.json") -> None:
        self.values, self.file = values, file
        self.known: set[str] = set()  # the keys that have been asked for or allowed

    def derive(self, values: dict[str, Any]) -> "Config":
        """Make a config of other values, whose keys count as known here once they are read."""
        derived = Config(values, self.file)
        derived.known = self.known
        return derived

    def allow(self, *keys: str) -> None:
        """Accept keys that the family's code reads, but that cannot change its output."""
        self.known.update(keys)

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        """Return a value, which is required unless it has a default. A null counts as absent."""
        self.known.add(key)
        value = self.values.get(key)
        if value is None and default is _REQUIRED:
            raise LoadError(f"config.json lacks {key}.")
        return default if value is None else value

    def size(self, key: str, default: Any = _REQUIRED) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < 1:
            raise LoadError(f"config.json has {key} = {value!r}; it must be a positive integer.")
        return value

    def number(self, key: str, default: Any = _REQUIRED) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise LoadError(f"config.json has {key} = {value!r}; it must be a positive number.")
        return float(value)

    def flag(self, key: str, default: Any = _REQUIRED) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise LoadError(f"{self.file} has {key} = {value!r}; it must be true or false.")
        return bool(value)

    def with_defaults(self, **defaults: Any) -> "Config":
        """Fill in absent keys, for a family whose defaults differ from Llama's."""
        filled = {key: self.get(key, value) for key, value in defaults.items()}
        return self.derive(self.values | filled)

    def require(self, **implemented: Any) -> None:
        """Refuse each option that is set to anything but its implemented value."""
        for key, value in implemented.items():
            if self.get(key, value) != value:
                raise LoadError(
                    f"{self.file} sets {key} to {self.values[key]!r}, which is not implemented."
                )

    def key_heads(self) -> int:
        heads = self.size("num_attention_heads")
        keys = self.size("num_key_value_heads", heads)
        if heads % keys:
            raise LoadError(f"config.json has {heads} heads, which {keys} KV heads do not divide.")
        return keys

    def mixture(self, width_key: str, chosen_key: str = "num_experts_per_tok") -> Mixture:
        experts, chosen = self.size("num_experts"), self.size(chosen_key)
        if chosen > experts:
            raise LoadError(f"config.json has {chosen_key} = {chosen}, but only {experts} experts.")
        return Mixture(experts, chosen, self.size(width_key))

    @property
    def rope_key(self) -> str:
        """The key that holds RoPE's settings. transformers too prefers the older one."""
        self.allow("rope_parameters")
        return "rope_scaling" if self.get("rope_scaling", None) else "rope_parameters"

    def rotary(self, head_size: int, *, partial: bool = False) -> Rotary:
        """Read `rope_theta` and `rope_scaling`, or the newer `rope_parameters`."""
        key = self.rope_key
        own = Config(self.get(key, {}))
        rope = self.derive(self.values | own.values)
        kind = own.get("rope_type", own.get("type", "default"))
        theta, share = rope.number("rope_theta", 10_000), rope.number("partial_rotary_factor", 1)
        if kind == "proportional" and rope.get("factor", 1) == 1:
            return Rotary(theta, head_size, share)
        nested = any(type(value) is dict for value in own.values.values())
        if nested or kind not in ("default", "llama3", "yarn"):
            raise LoadError(f"config.json sets {key} to {own.values!r}, which is not implemented.")
        if not partial:
            rope.require(partial_rotary_factor=1)
        dimensions = int(head_size * share)
        if dimensions % 2 or not 0 < dimensions <= head_size:
            raise LoadError(
                f"config.json implies that {dimensions} of a head's {head_size} dimensions rotate, "
                "which is not a number of pairs. Check head_dim and partial_rotary_factor."
            )
        if kind == "yarn":
            return _yarn(self, own, theta, dimensions)
        return Rotary(theta, dimensions, scaling=_llama3(rope) if kind == "llama3" else None)


def read_configs(folder: Folder, ignored: list[str]) -> tuple[Config, Config]:
    """Read config.json and generation_config.json, as if they lacked the `ignored` keys."""
    config, generation = (Config(folder.read(name), name) for name in _FILES)
    parts = [config.values, config.values.get("text_config"), generation.values]
    for key in dict.fromkeys(ignored):
        holders = [part for part in parts if isinstance(part, dict) and key in part]
        if not holders:
            raise LoadError(f"--ignore-config-key: neither {' nor '.join(_FILES)} has {key}.")
        for part in holders:
            del part[key]
    return config, generation


def _llama3(rope: Config) -> Llama3Scaling:
    factor, low, high = map(rope.number, ("factor", "low_freq_factor", "high_freq_factor"))
    return Llama3Scaling(factor, low, high, rope.size("original_max_position_embeddings"))


def _yarn(config: Config, rope: Config, theta: float, dimensions: int) -> Rotary:
    """Read YaRN's settings, with the defaults that transformers has."""
    key, context = "original_max_position_embeddings", config.size("max_position_embeddings")
    original = config.size(key, rope.size(key, context))
    factor = rope.number("factor", context / original)
    betas = rope.number("beta_fast", 32), rope.number("beta_slow", 1)
    if theta <= 1:
        raise LoadError(f"config.json has rope_theta = {theta}; YaRN needs it to be above 1.")
    growth = 0.1 * math.log(max(factor, 1))
    amplitude = 1 + growth
    if rope.get("mscale", 0) and rope.get("mscale_all_dim", 0):
        own, shared = rope.number("mscale"), rope.number("mscale_all_dim")
        amplitude = (1 + own * growth) / (1 + shared * growth)
    scaling = YarnScaling(factor, original, *betas, rope.flag("truncate", True))
    amplitude = rope.number("attention_factor", amplitude)
    return Rotary(theta, dimensions, scaling=scaling, amplitude=amplitude)


_CONFIG_NAME = re.compile(r"(^|_)(config|cfg)$")
_OTHER_CONFIGS = ("generation_config", "vision_config")

# Keys that no family's code uses to compute different logits, or that the loader reads elsewhere.
_HARMLESS = {
    *("architectures", "auto_map", "model_type", "transformers_version", "_name_or_path"),
    *("bos_token_id", "eos_token_id", "mask_token_id", "pad_token_id"),
    *("dtype", "torch_dtype", "attn_implementation", "_attn_implementation", "use_cache"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
    *("attention_dropout", "embedding_dropout", "output_dropout", "residual_dropout"),
    *("initializer_range", "router_aux_loss_coef", "gradient_checkpointing", "pretraining_tp"),
    "_pre_quantization_dtype",
}


def model_code(config: Config, folder: Folder) -> dict[str, str]:
    """The text of the model's Python files in the folder, and of those that they import."""
    waiting = re.findall(r"(\w+)\.\w+['\"]", str(config.get("auto_map", "")))
    waiting += [path.stem for path in sorted(folder.path.glob("modeling*.py"))]
    files: dict[str, str] = {}
    while waiting:
        name = f"{waiting.pop(0)}.py"
        if name not in files and (text := folder.text(name)):
            files[name] = text
            waiting += re.findall(r"^\s*from \.(?: import )?(\w+)", text, re.MULTILINE)
    return files


def refuse_unknown_keys(config: Config, folder: Folder) -> None:
    """Raise LoadError for a key that the model's own code reads and our loader has not read."""
    code = model_code(config, folder)
    text_config = config.get("text_config", {})
    values = config.values | (text_config if isinstance(text_config, dict) else {})
    unknown = {key for key in values if values[key] is not None} - config.known - _HARMLESS
    for name, text in code.items() if unknown else ():
        try:
            read = unknown & keys_read(text)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            read = unknown & set(re.findall(r"\w+", text))  # it may be for a newer Python
        if read:
            key = min(read)
            raise LoadError(
                f"config.json sets {key} to {values[key]!r:.100}. The model's {name} reads that "
                "key, and it is not implemented. If it does not change the output, give "
                f"--ignore-config-key {key}."
            )


def transformers_keys(config: Config) -> set[str]:
    """The keys that transformers has for this type of model."""
    with quiet_transformers():
        from transformers import CONFIG_MAPPING  # slow to import, and only masked LMs need it

        kind = str(config.get("model_type", ""))
        return set(CONFIG_MAPPING[kind]().to_dict()) if kind in CONFIG_MAPPING else set()


def keys_read(source: str) -> set[str]:
    """The keys that Python source reads from a model's config. Raises SyntaxError."""
    with warnings.catch_warnings(action="ignore"):  # such as invalid escapes in its strings
        tree = ast.parse(source)
    keys = set(_reads(tree, set()))
    for scope in ast.walk(tree):
        if isinstance(scope, ast.FunctionDef) and (aliases := _aliases(scope)):
            keys.update(_reads(scope, aliases))
        elif isinstance(scope, ast.ClassDef) and _is_config_class(scope):
            keys.update(_reads(scope, {"self", "kwargs"}), _arguments_used(scope))
    return keys


def _reads(scope: ast.AST, aliases: set[str]) -> Iterator[str]:
    for node in ast.walk(scope):
        match node:
            case (
                ast.Attribute(owner, str(key), ast.Load())
                | ast.Subscript(owner, ast.Constant(str(key)), ast.Load())
                | ast.Call(ast.Attribute(owner, "get" | "pop"), [ast.Constant(str(key)), *_])
                | ast.Call(ast.Name("getattr" | "hasattr"), [owner, ast.Constant(str(key)), *_])
            ) if _is_config(owner, aliases):
                yield key


def _is_config(node: ast.expr, aliases: set[str]) -> bool:
    match node:
        case (
            ast.Attribute(owner, "__dict__")
            | ast.Call(ast.Attribute(owner, "to_dict" | "get_text_config"))
            | ast.Call(ast.Name("vars"), [owner])
        ):
            return _is_config(owner, aliases)
        case ast.Name(name) | ast.Attribute(_, name):
            named = _CONFIG_NAME.search(name) and not name.endswith(_OTHER_CONFIGS)
            return bool(named) or name in aliases
    return False


def _aliases(function: ast.FunctionDef) -> set[str]:
    """The function's other names for a config, as after `c = self.config`."""
    names = set()
    for node in ast.walk(function):
        match node:
            case ast.Assign([ast.Name(name)], value) if _is_config(value, set()):
                names.add(name)
    return names


def _is_config_class(node: ast.ClassDef) -> bool:
    return node.name.endswith("Config") and "Generation" not in node.name


def _arguments_used(config_class: ast.ClassDef) -> set[str]:
    """The arguments that a config class computes with, as opposed to those it only stores."""
    stored = set()
    for node in ast.walk(config_class):
        match node:
            case ast.Assign([ast.Attribute(_, key)], ast.Name(name) as value) | ast.keyword(
                key, ast.Name(name) as value
            ) if key == name:
                stored.add(value)
    nodes = list(ast.walk(config_class))
    used = {node.id for node in nodes if isinstance(node, ast.Name) and node not in stored}
    return used & {node.arg for node in nodes if isinstance(node, ast.arg)}
