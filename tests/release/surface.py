"""Everything that a user's program may rely on, a line each.

python -m tests.release.surface > tests/release/surface.txt
"""

import inspect
import typing

import typer
from pydantic import BaseModel

import denoised.client
import denoised.worker
from denoised.cli.app import build_app
from denoised.protocol import commands, events, sampling
from denoised.protocol.keys import Keys


def python_names():
    for module in (denoised.client, denoised.worker):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path
            if typing.is_typeddict(value):
                yield from (f"{path}[{key}]" for key in value.__annotations__)
            elif inspect.isclass(value) and issubclass(value, BaseModel):
                yield from (f"{path}.{field}" for field in value.model_fields)
            elif inspect.isclass(value):
                yield from _members(path, value)


def _members(path, kind):
    if issubclass(kind, Exception):
        yield from (f"{path} is a {base.__name__}" for base in kind.__mro__[1:-3])
    for name, member in inspect.getmembers(kind):
        if name.startswith("_") and (name != "__init__" or not path.endswith(("Client", "Engine"))):
            continue
        if isinstance(member, property):
            yield f"{path}.{name}"
        elif inspect.isfunction(member):
            yield f"{path}.{name}()"
            for place, parameter in enumerate(inspect.signature(member).parameters.values()):
                at = f" at {place}" if parameter.kind < parameter.VAR_POSITIONAL else ""
                if place:
                    yield f"{path}.{name}({parameter.replace(annotation=parameter.empty)}){at}"


def flags():
    for name, command in typer.main.get_command(build_app()).commands.items():
        for place, option in enumerate(command.params):
            if option.opts[0].startswith("-"):
                yield from (
                    f"denoised {name} {flag}" for flag in option.opts + option.secondary_opts
                )
            else:
                yield f"denoised {name} {option.metavar} at {place}"


def settings():
    for command in build_app().registered_commands:
        for parameter in inspect.signature(command.callback.__wrapped__).parameters.values():
            model = next(iter(typing.get_args(parameter.annotation)), None)
            if prefix := getattr(model, "model_config", {}).get("env_prefix"):
                for name, field in model.model_fields.items():
                    simple = isinstance(field.default, str | int | float) and field.default != ""
                    yield f"{prefix}{name.upper()}" + (f" = {field.default}" if simple else "")


def records():
    for module in (commands, events, sampling):
        for name, value in vars(module).items():
            if inspect.isclass(value) and value.__module__ == module.__name__:
                yield from (f"record {name}.{key}" for key in getattr(value, "model_fields", ()))
    for name in ("FinishReason", "ErrorCode"):
        yield from (f"record {name} {word}" for word in typing.get_args(getattr(events, name)))


def keys():
    names = Keys("denoised", "Q")
    yield from (f"key {key}" for key in (names.commands, names.reply("RID"), names.done("NAME")))


def routes():
    from denoised.gateway.app import build_app
    from denoised.gateway.core import Gateway
    from denoised.gateway.settings import GatewaySettings
    from denoised.gateway.tgis.generation_pb2 import DESCRIPTOR

    api = build_app(Gateway(GatewaySettings()))
    while not hasattr(api, "openapi"):  # the layers around it
        (api,) = (value for name, value in vars(api).items() if name.strip("_") == "app")
    for path, methods in api.openapi()["paths"].items():
        yield from (f"route {method.upper()} {path}" for method in methods)
    for service in DESCRIPTOR.services_by_name.values():
        yield from (f"route gRPC {method.full_name}" for method in service.methods)


def surface(parts=(python_names, flags, settings, records, keys, routes)):
    return sorted({line for part in parts for line in part()})


if __name__ == "__main__":
    print(*surface(), sep="\n")
