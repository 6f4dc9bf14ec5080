"""Settings that locate a queue. Each is also a `DENOISED_*` variable, or a line of `.env`."""

import logging
import os
import socket
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from pydantic import Field, SecretStr, ValidationError, ValidationInfo, field_validator
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    InitSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from denoised.protocol.records import NAME_RULE, is_name
from denoised.runtime.environment import PREFIX, read_env_file, read_environment
from denoised.store.keys import Keys
from denoised.store.url import read_url, with_options

_URL_OPTIONS = {
    "redis_user": "username",
    "redis_password": "password",
    "sentinel_password": "sentinel_password",
    "redis_tls_ca": "ssl_ca_certs",
    "redis_tls_cert": "ssl_certfile",
    "redis_tls_key": "ssl_keyfile",
}
_CREDENTIALS = ("redis_password", "sentinel_password", "redis_tls_cert", "redis_tls_key")


def _url_option(description: str) -> Any:
    """A setting that is merged into `redis_url`, so that the URL alone is enough to connect."""
    return Field(default=None, exclude=True, repr=False, description=description)


class QueueSettings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=PREFIX,
        extra="forbid",
        hide_input_in_errors=True,  # the URL may hold a password
    )

    redis_url: str = Field(
        default="redis://localhost:6379",
        repr=False,
        description="The Redis or Valkey server: redis://, rediss://, unix://, redis+sentinel:// "
        "or redis+cluster://.",
    )
    redis_user: str | None = _url_option(
        "The ACL user. Put its password in DENOISED_REDIS_PASSWORD."
    )
    redis_password: SecretStr | None = _url_option("Redis's password.")
    sentinel_password: SecretStr | None = _url_option("The Sentinels' own password.")
    redis_tls_ca: Path | None = _url_option(
        "A PEM file of certificate authorities to trust for Redis."
    )
    redis_tls_cert: Path | None = _url_option("A PEM client certificate for Redis.")
    redis_tls_key: Path | None = _url_option(
        "The client certificate's key, if it is in another file."
    )
    queue: str = Field(
        default="default", description="The queue's name. Each queue serves one model."
    )
    key_prefix: str = Field(default="denoised", description="The prefix of every Redis key.")

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Arguments, then the environment, then `.env`. An empty variable counts as not set."""

        def ours(variables: Mapping[str, str]) -> dict[str, str]:
            values = {name: variables.get(PREFIX + name.upper()) for name in cls.model_fields}
            return {name: value for name, value in values.items() if value}

        def source(values: Mapping[str, str]) -> EnvSettingsSource:
            made = EnvSettingsSource(settings_cls)
            made.env_vars = {PREFIX.lower() + name: value for name, value in values.items()}
            return made

        assert isinstance(init_settings, InitSettingsSource)
        file = read_env_file()
        for fault in file.faults:  # a command has stopped by now, but a library must not
            logging.getLogger("denoised").warning("%s The line is ignored.", fault)
        in_environment, in_file = ours(read_environment()), ours(file.values)
        expanded = [name for name in in_file if PREFIX + name.upper() in file.expanded]
        _keep_secrets_from_the_file(init_settings.init_kwargs, in_environment, in_file, expanded)
        return init_settings, source(in_environment), source(in_file)

    @field_validator("redis_url")
    @classmethod
    def _usable_url(cls, url: str) -> str:
        read_url(url)
        return url

    @field_validator("sentinel_password")
    @classmethod
    def _has_sentinels(cls, password: SecretStr | None, info: ValidationInfo) -> SecretStr | None:
        if password and not _scheme(info).endswith("+sentinel"):
            raise ValueError("should go with a redis+sentinel:// URL")
        return password

    @field_validator("redis_tls_ca", "redis_tls_cert", "redis_tls_key")
    @classmethod
    def _usable_for_tls(cls, file: Path | None, info: ValidationInfo) -> Path | None:
        if file is None:
            return None
        if not _scheme(info).startswith(("rediss", "valkeys")):
            raise ValueError("should go with a rediss:// URL: this one has no TLS")
        if not os.access(file, os.R_OK) or file.is_dir():
            raise ValueError("should be a file that can be read")
        return file.absolute()

    @field_validator("queue", "key_prefix")
    @classmethod
    def _usable_in_keys(cls, name: str) -> str:
        if not is_name(name):
            raise ValueError(f"should be {NAME_RULE}")
        return name

    def model_post_init(self, context: object, /) -> None:
        given = {
            option: value.get_secret_value() if isinstance(value, SecretStr) else str(value)
            for name, option in _URL_OPTIONS.items()
            if (value := getattr(self, name))
        }
        if given:
            self.redis_url = with_options(self.redis_url, given)

    @property
    def keys(self) -> Keys:
        return Keys(self.key_prefix, self.queue)


def _keep_secrets_from_the_file(
    arguments: Mapping[str, Any],
    environment: Mapping[str, str],
    file: Mapping[str, str],
    expanded: Collection[str],
) -> None:
    """Refuse a `.env` that chooses who gets a secret which it does not hold itself.

    The file may have come with a folder that someone else wrote. Raises ValidationError.
    """
    outside = {**environment, **arguments}
    url = str(outside.get("redis_url") or file.get("redis_url", ""))
    try:
        parsed = read_url(url)
    except ValueError:
        return  # there is no URL, or its validator will say what is wrong

    def is_used(name: str) -> bool:
        return name not in _URL_OPTIONS or with_options(url, {_URL_OPTIONS[name]: "x"}) != url

    # A certificate authority decides who may pose as the host, so it counts as choosing the host.
    choices = [name for name in ("redis_url", "redis_tls_ca") if name in file.keys() - outside]
    own = {name: value for name, value in file.items() if name not in expanded}
    secrets = [name for name in _CREDENTIALS if environment.get(name) not in (None, own.get(name))]
    secrets += [name for name in expanded if name not in outside]
    if parsed.secrets and "redis_url" in outside:
        secrets.append("redis_url")
    choice, secret = (next(filter(is_used, names), None) for names in (choices, secrets))
    if choice and secret:
        problem = (
            f"should not come from .env while {PREFIX}{secret.upper()} takes a value from outside "
            "it, or the file could send a secret to any server. Set both in the environment, or "
            "write both out in .env"
        )
        raise ValidationError.from_exception_data(
            QueueSettings.__name__,
            [{"type": "value_error", "loc": (choice,), "input": "", "ctx": {"error": problem}}],
        )


def _scheme(info: ValidationInfo) -> str:
    return str(info.data.get("redis_url", "")).partition(":")[0]


def private_socket(folder: Path) -> Path:
    return folder.absolute() / "server.sock"


def private_url(folder: Path) -> str:
    return f"unix://{quote(str(private_socket(folder)))}"


def is_running(folder: Path) -> bool:
    """Whether the private Redis in this folder listens. It never blocks.

    A killed Redis leaves its socket file behind, so it tries to connect.
    """
    try:
        if not private_socket(folder).is_socket():
            return False
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            probe.connect(str(private_socket(folder)))
    except OSError as error:
        return isinstance(error, BlockingIOError)  # it listens, but is busy
    return True


def _default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share") / "denoised"


class ConnectionSettings(QueueSettings):
    data_dir: Path = Field(
        default_factory=_default_data_dir,
        description="The folder of the private Redis that `serve` starts. While that Redis "
        "runs, it is the default for --redis-url. Default: ~/.local/share/denoised.",
    )

    @field_validator("data_dir")
    @classmethod
    def _from_home(cls, folder: Path) -> Path:
        return Path(os.path.expanduser(folder))  # noqa: PTH111 (Path's raises for an unknown user)

    @property
    def has_url(self) -> bool:
        return "redis_url" in self.model_fields_set

    def private(self) -> Self:
        return self.model_copy(update={"redis_url": private_url(self.data_dir)})

    def located(self) -> Self:
        """The URL that was given, else a running private Redis, else the default URL."""
        return self.private() if not self.has_url and is_running(self.data_dir) else self
