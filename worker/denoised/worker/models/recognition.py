"""Works out a checkpoint's family and release. If its files leave that open, it is refused."""

import re
from collections.abc import Callable, Iterator
from typing import TypeVar

from denoised.runtime.logs import logger
from denoised.worker.errors import LoadError
from denoised.worker.models.checkpoint import Folder
from denoised.worker.models.config import Config, model_code
from denoised.worker.models.families import FAMILIES, Family

_T = TypeVar("_T")


def recognise(config: Config, folder: Folder, named: str | None) -> str:
    """Return the family that the operator named, or else the one that fits the checkpoint."""
    if named is not None and named not in FAMILIES:
        raise LoadError(f"There is no family {named!r}. {_known_families()}")
    matches = [named] if named else _by_architecture(config)
    name = matches[0] if len(matches) == 1 else _choose_family(matches, config, folder)
    config.require(quantization=None)  # MLX's key
    return name


def trained_block_size(family: Family, config: Config, folder: Folder) -> int:
    """Find the block size of a family whose releases differ in it. Raises LoadError."""

    def sizes(text: str) -> set[int]:
        found = re.search(family.block_hint or "", text, re.IGNORECASE)
        return {int(found[1] or family.defaults["block_size"])} if found else set()

    size = _choose("block_size", folder, sizes, _in_files(config, folder, sizes))
    if size is None:
        raise LoadError(
            f"Neither the name nor the files of {folder.model} tell which block size it was "
            """trained with. Give it, as in --defaults '{"block_size": 4}'."""
        )
    return size


def release_names(config: Config, folder: Folder) -> list[str]:
    """The checkpoint's own names, and then those that its files give."""
    return [*folder.names, *(name for _, name in _names_in_files(config, folder))]


def _by_architecture(config: Config) -> list[str]:
    listed = config.get("architectures")
    architecture = str(listed[0] if listed and isinstance(listed, list) else listed)
    plain = architecture.removeprefix("FSDP")  # torch renames the class of a model that it shards
    matches = [
        name
        for name, f in FAMILIES.items()
        if f.architecture and re.fullmatch(f.architecture, plain)
    ]
    if not matches:
        raise LoadError(f"The architecture {architecture} is not supported. {_known_families()}")
    keys = {name: key for name in matches if (key := FAMILIES[name].key_hint)}
    marked = [name for name, key in keys.items() if config.get(key, None) is not None]
    return marked or [name for name in matches if name not in keys] or matches


def _known_families() -> str:
    return f"The families: {', '.join(sorted(FAMILIES))}."


def _choose_family(matches: list[str], config: Config, folder: Folder) -> str:
    """Tell apart the families that share an architecture, by their hints."""

    def fitting(text: str) -> set[str]:
        return {name for name in matches if _has(FAMILIES[name].name_hint, text, re.IGNORECASE)}

    evidence = _in_files(config, folder, fitting)
    for file, text in model_code(config, folder).items():
        evidence |= {name: file for name in matches if _has(FAMILIES[name].code_hint, text)}
    evidence = evidence or {name: "the folder's name" for name in matches if name in folder.names}
    family = _choose("family", folder, fitting, evidence)
    if family is None:
        said = " and ".join(f"{source} points to {name}" for name, source in evidence.items())
        raise LoadError(
            f"{folder.model} could be {' or '.join(matches)}, which decode differently, and "
            f"{said or 'neither its name nor its files tell which'}. Give it with --family."
        )
    return family


def _has(pattern: str | None, text: str, flags: int = 0) -> bool:
    return pattern is not None and re.search(pattern, text, flags) is not None


def _choose(
    setting: str, folder: Folder, read: Callable[[str], set[_T]], in_files: dict[_T, str]
) -> _T | None:
    """Take what the checkpoint's own name says, or else what all of its files agree on."""
    in_names = [dict.fromkeys(read(name), f"the name {name}") for name in folder.names]
    for evidence in (*in_names, in_files):
        if len(evidence) == 1:
            ((value, source),) = evidence.items()
            logger().info("checkpoint recognised", **{setting: value}, source=source)
            return value
    return None


def _in_files(config: Config, folder: Folder, read: Callable[[str], set[_T]]) -> dict[_T, str]:
    """Map each value that `read` finds in a name in the files to the place of that name."""
    names = _names_in_files(config, folder)
    return {value: source for source, name in names for value in read(name)}


def _names_in_files(config: Config, folder: Folder) -> Iterator[tuple[str, str]]:
    """Yield the places that name this checkpoint or the one it was trained from, and the names."""
    yield "_name_or_path in config.json", _last_part(config.get("_name_or_path", ""))
    # transformers 4 saves a fine-tune's classes as `owner/name--module.Class`.
    for name in re.findall(r"/([\w.-]+)--", str(config.get("auto_map", ""))):
        yield "auto_map in config.json", name
    card = folder.text("README.md")
    if title := re.search(r"^# (\S+)\s*$", card, re.MULTILINE):
        yield "the title of README.md", _last_part(title[1])
    if base := re.search(r"^base_model:[\s-]*(\S+)", card, re.MULTILINE):
        yield "base_model in README.md", _last_part(base[1])


def _last_part(name: object) -> str:
    return str(name).rstrip("/").rpartition("/")[2]
