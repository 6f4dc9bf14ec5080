"""Timing llama.cpp's `llama-diffusion-cli`, on a workload's weights in each of its fast types."""

import re
import subprocess
from pathlib import Path

import gguf
import torch

from benchmarks.workloads import BLOCK, MASK, OUTPUT, PER_STEP

TYPES = ("BF16", "F16", "Q8_0", "Q4_0", "Q4_K", "IQ4_NL")  # those with blocked matmuls on x86
_STEP = re.compile(r"(\d+)\.(\d+)\.(\d+)\.(\d+) I\s+diffusion step:")


def convert(programs, workload, kind):
    """`programs` is the folder of llama.cpp's programs."""
    path = workload.folder / f"{kind}.gguf"
    if not path.exists():
        words = "--pure", _write(workload), path.with_suffix(".part"), kind
        subprocess.run([Path(programs, "llama-quantize"), *words], check=True, capture_output=True)
        path.with_suffix(".part").replace(path)
    return path


def _write(workload):
    path = workload.folder / "source.gguf"
    if path.exists():
        return path
    config = workload.config
    mixture = config.model_type != "llama"
    kind = gguf.MODEL_ARCH.LLADA_MOE if mixture else gguf.MODEL_ARCH.LLADA
    writer = gguf.GGUFWriter(path.with_suffix(".part"), gguf.MODEL_ARCH_NAMES[kind])
    _describe(writer, config, mixture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    for name, tensor in _stack_experts(workload.tensors()):
        if not mixture and re.search(r"[qk]_proj", name):  # its RoPE pairs adjacent dimensions
            halves = tensor.unflatten(0, (-1, 2, config.head_dim // 2))
            tensor = halves.transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.with_suffix(".part").replace(path)


def _describe(writer, config, mixture):
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_diffusion_shift_logits(False)
    if mixture:
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    # It takes only text. So each id is spelt as itself, and the template adds nothing.
    writer.add_tokenizer_model("llama")
    writer.add_token_list([_spell([token]) for token in range(config.vocab_size)])
    writer.add_token_types([gguf.TokenType.USER_DEFINED] * config.vocab_size)
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)
    writer.add_mask_token_id(MASK)
    writer.add_chat_template("{{ messages[0].content }}")


def _stack_experts(tensors):
    stacks = {}
    for name, tensor in tensors.items():
        if found := re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", name):
            stacks.setdefault(found[1] + found[3], {})[int(found[2])] = tensor
        else:
            yield name, tensor
    for name, stack in stacks.items():
        yield name, torch.stack([stack[expert] for expert in sorted(stack)])


def _spell(ids):
    return "".join(f"<{token}>" for token in ids)


def command(programs, model, prompt, flash_attention):
    length, threads = len(prompt) + OUTPUT, torch.get_num_threads()
    settings = {"-m": model, "-p": _spell(prompt), "-t": threads, "-tb": threads, "--temp": 0}
    settings |= dict.fromkeys(("-ub", "-b", "-c"), length) | {"-fa": flash_attention}
    # It shares its steps among as many blocks as the prompt and the output would fill together.
    settings |= {"--diffusion-block-length": BLOCK, "--diffusion-steps": length // PER_STEP}
    words = [str(word) for pair in settings.items() for word in pair]
    logs = "--log-prefix", "--log-timestamps", "--log-colors", "off"
    return [Path(programs, "llama-diffusion-cli"), *words, *logs]


def step_seconds(words, steps):
    """The mean time of a step, from llama.cpp's log, without the load and the first step."""
    log, times = "", []
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        while len(times) < steps + 2 and (more := process.stdout.read1()):
            log += more.decode(errors="replace")
            times = _STEP.findall(log)
        process.kill()
    if len(times) < 3:
        raise RuntimeError(f"llama.cpp stopped early:\n{log[-2000:]}")
    starts = [60 * int(m) + int(s) + int(ms) / 1e3 + int(us) / 1e6 for m, s, ms, us in times]
    return (starts[-1] - starts[1]) / (len(starts) - 2)
