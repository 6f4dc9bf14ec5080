"""Plain PyTorch operations, which are the reference, and their tuned forms."""
