"""Where a queue is. Each setting is also a `DENOISED_*` variable, or a line of `.env`."""

from pydantic import Field, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from denoised.protocol.fields import NAME_RULE, is_name
from denoised.protocol.keys import Keys
from denoised.protocol.url import connection_options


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
        description="The Redis or Valkey server: redis://, rediss:// or unix://.",
    )
    queue: str = Field(default="default", description="The queue: one pool of workers, one model.")
    key_prefix: str = Field(default="denoised", description="The start of every key's name.")

    @field_validator("redis_url")
    @classmethod
    def _usable_url(cls, url: str) -> str:
        connection_options(url)
        return url

    @field_validator("queue", "key_prefix")
    @classmethod
    def _usable_in_keys(cls, name: str) -> str:
        if not is_name(name):
            raise ValueError(f"should be {NAME_RULE}")
        return name

    @property
    def keys(self) -> Keys:
        return Keys(self.key_prefix, self.queue)
