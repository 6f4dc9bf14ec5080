"""The names that papers and their scripts give to our parameters."""

from typing import NamedTuple


class Translation(NamedTuple):
    ours: str
    remark: str = ""  # where the value must change too

    def advice(self, spelling: str | None = None) -> str:
        """What to write instead. `spelling` is our name as this caller writes it, as a flag."""
        return f"Use {spelling or self.ours}{self.remark and ', '}{self.remark}"


_ORDER = Translation("unmask_order", "with a value such as confidence, entropy or random")
_STEPS = Translation("max_denoising_steps", "which counts the steps of one block")

PAPER_NAMES = {
    **dict.fromkeys(("steps", "diffusion_steps", "denoising_steps", "steps_per_block"), _STEPS),
    **dict.fromkeys(("gen_length", "max_new_tokens"), Translation("max_tokens")),
    **dict.fromkeys(("remasking", "remasking_strategy", "alg"), _ORDER),
    **dict.fromkeys(("threshold", "confidence_threshold"), Translation("accept_threshold")),
    "block_length": Translation("block_size"),
    "small_block_size": Translation("sub_block_size"),
    "factor": Translation("accept_factor"),
    "use_cache": Translation("cache_mode", "with the value prefix"),
    "dual_cache": Translation("cache_mode", "with the value dual"),
    "editing_threshold": Translation("edit_threshold"),
    "max_post_steps": Translation("max_edit_steps"),
    "confidence_eos_eot_inf": Translation("end_tokens_last"),
}
