"""The operator's choices about the model and the engine. No torch."""

import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from denoised.worker.config.card import ReasoningParser, ToolCallParser


class EngineOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str = Field(description="A Hugging Face name or a folder.")
    revision: str | None = Field(None, description="The hub branch, tag or commit.")
    served_name: str | None = Field(
        None, description="The model name that jobs and API requests use."
    )
    family: str | None = Field(
        None, description="The model family, if the worker cannot recognise it from the checkpoint."
    )
    ignore_config_key: list[str] = Field(
        [], description="Load the model as if its config files lacked this key."
    )
    chat_template: str | None = Field(
        None, description="The path of a Jinja file to use as the model's chat template."
    )
    device: str = Field(
        "auto",
        description="auto, cpu, cuda or cuda:N. With --tensor-parallel it may be a list, such "
        "as cuda:0,cuda:2.",
    )
    tensor_parallel: int = Field(
        1,
        ge=1,
        le=64,
        description="Divide the model between this many processes, called ranks. At most 64.",
    )
    rank_timeout_s: float = Field(
        30.0, ge=1, le=86_400, description="The worker exits if a rank is frozen this long."
    )
    dtype: Literal["auto", "float32", "bfloat16"] = Field(
        "auto",
        description="The type to compute in. auto is the fastest that the hardware runs natively.",
    )
    quantize: Literal["none", "int8", "int4", "fp8"] = Field(
        "none",
        description="Round the weights as they load. int8 needs x86, int4 needs x86 or CUDA, "
        "and fp8 needs an Ada or later GPU.",
    )
    fp8_head: bool = Field(
        False,
        description="Round the head to FP8, at a cost in quality. It needs an Ada or later GPU.",
    )
    reference_kernels: bool = Field(
        False, description="Compute with plain PyTorch alone, which is several times slower."
    )
    autotune_s: float = Field(
        60.0,
        ge=0,
        le=3600,
        description="The most seconds that a start spends on finding a GPU's fastest kernels. "
        "0 uses the built-in choices.",
    )
    images: bool = Field(
        True, description="Load the vision tower, if the model has one, so that it takes images."
    )
    threads: PositiveInt | None = Field(
        None, description="The most CPU threads for the model. Ranks divide them."
    )
    max_batch: PositiveInt = Field(64, description="The most jobs to run at once.")
    max_step_tokens: PositiveInt | None = Field(
        None,
        description="The most tokens in one forward pass. A lower value makes steps shorter and "
        "aborts quicker.",
    )
    kv_tokens: PositiveInt | None = Field(
        None,
        description="The size of the KV pool in tokens. By default it depends on the free memory.",
    )
    kv_share: float | None = Field(
        None, gt=0, le=1, description="The KV pool's share of the free memory, such as 0.25."
    )
    max_model_len: PositiveInt | None = Field(
        None, description="The longest prompt plus output. By default the model's trained context."
    )
    default_max_tokens: PositiveInt | None = Field(
        None,
        description="The output length of a job whose max_tokens is null. By default it is 512 "
        "under full attention, and otherwise 4096.",
    )
    max_output_tokens: PositiveInt | None = Field(
        None, description="The longest output of any job, whatever its max_tokens."
    )
    max_scored_prompt: PositiveInt = Field(
        512,
        description="The longest prompt that a masked model scores for prompt_logprobs. Each "
        "token costs one pass.",
    )
    mask_token_id: NonNegativeInt | None = Field(
        None, description="Use this mask token in place of the checkpoint's."
    )
    eos_token_id: list[NonNegativeInt] | None = Field(
        None, description="Use this end token in place of the checkpoint's."
    )
    tool_call_parser: ToolCallParser = Field(
        "auto", description="How the model writes tool calls. auto reads it from the template."
    )
    reasoning_parser: ReasoningParser = Field(
        "auto", description="How the model marks reasoning. auto reads it from the template."
    )
    defaults: dict[str, Any] = Field(
        {},
        description="A JSON object of sampling parameters. They apply where a job gives no value.",
    )
    lora: list[str] = Field(
        [], description="NAME=PATH: a LoRA adapter in PEFT's format, from a folder or the hub."
    )
    drafter: str | None = Field(
        None, description="A DFlash drafter for this Llama or Qwen model: a hub name or a folder."
    )
    always_draft: bool = Field(
        False, description="Draft a whole block in every round, even where that is slower."
    )

    @field_validator("chat_template", mode="before")
    @classmethod
    def _path_as_text(cls, path: object) -> object:
        return str(path) if isinstance(path, Path) else path

    @field_validator("lora")
    @classmethod
    def _named_once(cls, entries: list[str]) -> list[str]:
        if not all(re.fullmatch(r"[A-Za-z0-9_/-]{1,200}=.*\S.*", entry) for entry in entries):
            raise ValueError("should be NAME=PATH, with a name of letters, digits, _, - and /")
        names = [entry.partition("=")[0] for entry in entries]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"should name each adapter once, but has {twice[0]} twice")
        return entries

    @model_validator(mode="after")
    def _a_device_for_each_rank(self) -> Self:
        listed, ranks = [name.strip() for name in self.device.split(",")], self.tensor_parallel
        if len(listed) not in (1, ranks):
            raise ValueError(
                f"--device lists {len(listed)} devices, but --tensor-parallel is {ranks}"
            )
        if len(listed) > 1 and not all(name.startswith("cuda:") for name in listed):
            raise ValueError("--device can list only GPUs, as in cuda:0,cuda:2")
        if (
            ranks == 1
            and self.rank_timeout_s != EngineOptions.model_fields["rank_timeout_s"].default
        ):
            raise ValueError("--rank-timeout-s applies only with --tensor-parallel")
        return self

    @model_validator(mode="after")
    def _one_pool_size(self) -> Self:
        if self.kv_tokens and self.kv_share:
            raise ValueError("Give --kv-tokens or --kv-share, not both")
        return self
