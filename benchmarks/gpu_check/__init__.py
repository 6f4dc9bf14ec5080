"""`scripts/gpu-check`: check the CUDA path on this machine's GPU, then time it.

`parts` lists the parts, `runner` runs each in a process of its own, and `targets` holds their
figures to the goals. They and `command` import no torch.
The other modules do the work.
"""
