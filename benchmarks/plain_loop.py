"""The peer: denoising as the models' own scripts do it, with one transformers call a step."""

import torch


@torch.inference_mode()
def denoise(model, prompt, mask_id, length, block_size, per_step, steps=None):
    """Greedy, most confident first. Only the open block pays for a softmax."""
    ids = torch.tensor([prompt + [mask_id] * length], device=model.device)
    for step in range(steps or length // per_step):
        start = len(prompt) + step * per_step // block_size * block_size
        block = ids[0, start : start + block_size]
        logits = model(ids, use_cache=False).logits[0, start : start + block_size].float()
        logits[:, mask_id] = -torch.inf
        confidence, best = logits.softmax(1).max(1)
        surest = confidence.masked_fill(block != mask_id, -1).topk(per_step).indices
        block[surest] = best[surest]
    return ids[0, len(prompt) :].tolist()
