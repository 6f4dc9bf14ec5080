"""The names that the manual shows to programs, a line each, with their defaults and choices.

python -m tests.release.surface > tests/release/surface.txt
"""

import dataclasses
import inspect
import re
import typing

import typer
from pydantic import BaseModel

import denoised.client
import denoised.worker
from denoised.batch.requests import DETAILS, RESULTS
from denoised.cli.app import build_app
from denoised.cli.bench import summarise
from denoised.cli.flags import flag_of
from denoised.protocol import commands, events, sampling
from denoised.store.keys import Keys
from denoised.worker.sampling.unmask import ORDERS
from tests.docs.manual import BLOCKS, TEXT, inline_code

SHOWN = set(re.findall(r"\w+", " ".join([*inline_code(TEXT), *(block.code for block in BLOCKS)])))
SHOWN -= {word for word in SHOWN if word.startswith("_")}  # private modules, in the architecture
SAMPLING_FLAGS = {flag_of(name) for name in sampling.SamplingParams.model_fields}


def python_names():
    for module in (denoised.client, denoised.worker):
        for name in module.__all__:
            value = getattr(module, name)
            if name in SHOWN:
                yield f"{module.__name__}.{name}"
            if not inspect.isclass(value) or value.__module__.startswith("denoised.protocol"):
                continue  # `records` has the events' fields, which are also the keywords of submit
            if issubclass(value, BaseModel):
                yield from _fields(name, value)
            elif not typing.is_typeddict(value):
                yield from _members(name, value)


def _fields(path, model):
    for name in sorted(SHOWN.intersection(inspect.get_annotations(model), model.model_fields)):
        field = model.model_fields[name]
        yield next(_default(f"{path}.{name}", field), f"{path}.{name}")
        if name != "type":  # its one choice is its default
            yield from _choices(f"{path}.{name}", field.annotation)


def _choices(path, annotation):
    if typing.get_origin(annotation) is typing.Literal:
        words = [word for word in typing.get_args(annotation) if word in SHOWN]
        yield from (f"{path} may be {word!r}" for word in words)
    else:
        for part in typing.get_args(annotation):
            yield from _choices(path, part)


def _default(path, field):
    if isinstance(field.default, str | int | float) and field.default != "":
        yield f"{path} = {field.default}"


def _attributes(kind):
    """Those that a constructor sets, which the class itself does not have."""
    for base in kind.__mro__:
        if dataclasses.is_dataclass(base):  # its constructor has no source
            yield from (field.name for field in dataclasses.fields(base))
        elif inspect.isfunction(start := vars(base).get("__init__")):
            yield from re.findall(r"self\.([a-z]\w*)(?:: .+)? = ", inspect.getsource(start))


def _members(path, kind):
    yield from (f"{path}.{name}" for name in _attributes(kind) if name in SHOWN)
    for name, words in (("__enter__", "with"), ("__aenter__", "async with")):
        if hasattr(kind, name):
            yield f"{path} works in {words}"
    if issubclass(kind, Exception):
        yield from (f"{path} is a {base.__name__}" for base in kind.__mro__[1:-3])
    constructor = {"__init__"} if path.endswith(("Client", "Engine")) else set()
    for name in (SHOWN | constructor) & set(dir(kind) if path in SHOWN else vars(kind)):
        if isinstance(member := getattr(kind, name), property):
            yield f"{path}.{name}"
        elif inspect.isfunction(member):
            yield "await " * inspect.iscoroutinefunction(member) + f"{path}.{name}()"
            for place, parameter in enumerate(inspect.signature(member).parameters.values()):
                at = f" at {place}" if parameter.kind < parameter.VAR_POSITIONAL else ""
                if place and parameter.name in SHOWN:
                    yield f"{path}.{name}({parameter.replace(annotation=parameter.empty)}){at}"


def flags():
    """The manual has every flag (tests/docs/test_flags.py). Sampling flags follow `records`."""
    commands = {
        f"{name} {subcommand}".strip(): command
        for name, group in typer.main.get_command(build_app()).commands.items()
        for subcommand, command in getattr(group, "commands", {"": group}).items()
    }
    everywhere = set.intersection(*({o.opts[0] for o in c.params} for c in commands.values()))
    for name, command in commands.items():
        for place, option in enumerate(command.params):
            flag = option.opts[0]
            if not flag.startswith("-"):
                yield f"denoised {name} {option.metavar} at {place}"
            elif flag in SAMPLING_FLAGS:
                yield f"denoised {name} takes sampling flags"
            else:
                owner = "COMMAND" if flag in everywhere else name
                yield f"denoised {owner} {' '.join(option.opts + option.secondary_opts)}"


def settings():
    for command in build_app().registered_commands:
        for parameter in inspect.signature(command.callback.__wrapped__).parameters.values():
            model = next(iter(typing.get_args(parameter.annotation)), None)
            if not hasattr(model, "model_fields") or model is sampling.SamplingParams:
                continue
            prefix = model.model_config.get("env_prefix")
            for name, field in model.model_fields.items():
                if prefix:
                    path = f"{prefix}{name.upper()}"
                    yield next(_default(path, field), path)
                else:
                    path = f"denoised {command.name} {flag_of(field.title or name)}"
                    yield from _default(path, field)
                yield from _choices(path, field.annotation)


def records():
    for module in (commands, events, sampling):
        for name, value in vars(module).items():
            if inspect.isclass(value) and value.__module__ == module.__name__:
                yield from _fields(f"record {name}", value) if issubclass(value, BaseModel) else ()
    yield from _choices("record Reply.finish_reason", events.FinishReason)
    yield from (f"record SamplingParams.unmask_order may be {name!r}" for name in SHOWN & {*ORDERS})


def reports():
    """What programs read from `batch`'s output and from `bench --json`."""
    yield from (f"batch column {name}" for name in SHOWN & {*RESULTS, *DETAILS})
    yield from (f"bench figure {name}" for name in SHOWN & {*summarise([], [], seconds=1)})


def keys():
    names = Keys("denoised", "Q")
    yield from (f"key {key}" for key in (names.commands, names.reply("RID"), names.done("NAME")))


def routes():
    from denoised.gateway.app import build_app
    from denoised.gateway.batches.scheduler import BatchScheduler
    from denoised.gateway.core import Gateway
    from denoised.gateway.settings import GatewaySettings
    from denoised.gateway.tgis.generation_pb2 import DESCRIPTOR

    gateway = Gateway(GatewaySettings())
    api = build_app(gateway, BatchScheduler(gateway))
    while not hasattr(api, "openapi"):  # the layers around it
        (api,) = (value for name, value in vars(api).items() if name.strip("_") == "app")
    for path, methods in api.openapi()["paths"].items():
        yield from (f"route {method.upper()} {path}" for method in methods)
    for service in DESCRIPTOR.services_by_name.values():
        yield from (f"route gRPC {method.full_name}" for method in service.methods)


def surface(parts=(python_names, flags, settings, records, reports, keys, routes)):
    return sorted({line for part in parts for line in part()})


if __name__ == "__main__":
    print(*surface(), sep="\n")
