"""Where a queue is. Each setting is also a `DENOISED_*` variable, or a line of `.env`."""

import os
from pathlib import Path
from typing import Any

from pydantic import Field, SecretStr, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from denoised.protocol.fields import NAME_RULE, is_name
from denoised.protocol.keys import Keys
from denoised.protocol.url import read_url, with_options

_URL_OPTIONS = {
    "redis_user": "username",
    "redis_password": "password",
    "sentinel_password": "sentinel_password",
    "redis_tls_ca": "ssl_ca_certs",
    "redis_tls_cert": "ssl_certfile",
    "redis_tls_key": "ssl_keyfile",
}


def _url_option(description: str) -> Any:
    """It is folded into `redis_url`, which is then all that a connection or a child needs."""
    return Field(default=None, exclude=True, repr=False, description=description)


class QueueSettings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="DENOISED_",
        env_file=".env",
        env_ignore_empty=True,
        dotenv_filtering="only_existing",  # one .env serves every command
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
    redis_password: SecretStr | None = _url_option("The server's password.")
    sentinel_password: SecretStr | None = _url_option("The Sentinels' own password.")
    redis_tls_ca: Path | None = _url_option("A PEM file of authorities to trust for the server.")
    redis_tls_cert: Path | None = _url_option("A PEM certificate to show to the server.")
    redis_tls_key: Path | None = _url_option("That certificate's key, if it is in another file.")
    queue: str = Field(default="default", description="The queue: one pool of workers, one model.")
    key_prefix: str = Field(default="denoised", description="The start of every key's name.")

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


def _scheme(info: ValidationInfo) -> str:
    return str(info.data.get("redis_url", "")).partition(":")[0]
