"""Tuned backends for CPUs: our C kernels for x86, and oneDNN's matmuls.

    backends.py       which backends this CPU has, and the oneDNN ones
    instructions.py   which vector instructions this CPU has
    build.py          compiling and loading the C files, which library.c lists
    ops.py            wrappers of the C kernels that have no weights
    layers.py         wrappers of those that do: packing, linear layers, experts, a fused layer
    int4.py           the same for 4-bit weights

The C kernels run on torch's OpenMP threads. This package imports `kernels.batch`,
`kernels.interface` and `kernels.reference`.
"""
