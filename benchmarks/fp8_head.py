"""What rounding only the head to FP8 does to a real model's predictions, by the reference kernel.

python -m benchmarks.fp8_head
"""

from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
import transformers as hf

from denoised.worker.kernels.reference import fp8

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ("assignment", "calls", "class", "function")  # of the Python language reference


@torch.inference_mode()
def main():
    model = hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer, weight = hf.AutoTokenizer.from_pretrained(MODEL), model.lm_head.weight
    ids = torch.tensor([tokenizer(topics[name]).input_ids[:256] for name in TOPICS])
    hidden, targets = model.model(ids).last_hidden_state[:, :-1].flatten(0, 1), ids[:, 1:].flatten()
    exact = F.linear(hidden, weight).log_softmax(1)
    heads = {
        "bfloat16": lambda x: F.linear(x.bfloat16().float(), weight),
        "FP8": fp8.linear(fp8.quantize(weight), None),
    }
    for name, head in heads.items():
        rounded = head(hidden).bfloat16().float().log_softmax(1)
        same = (rounded.argmax(1) == exact.argmax(1)).float().mean()
        kl = F.kl_div(rounded, exact, reduction="batchmean", log_target=True)
        rise = (F.nll_loss(rounded, targets) - F.nll_loss(exact, targets)).expm1()
        print(f"{name}: same top token {same:.1%}, KL {kl:.4f}, perplexity {rise:+.1%}")


if __name__ == "__main__":
    main()
