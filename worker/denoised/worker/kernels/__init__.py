"""The operations that models and the sampler are built from, and the backends that run them.

    interface.py   the list of operations, and the capabilities that a backend declares
    batch.py       the flat batch and the attention settings, as kernels receive them
    platform.py    choosing the device, the dtype and a backend for each operation
    self_test.py   the inputs on which a backend must match the reference kernel at start-up
    autotune.py    timing a GPU backend's tiles and library calls, and caching the choices
    gpu.py         explaining why a GPU cannot be used
    reference/     every operation in PyTorch, and the quantized weight formats
    cpu/           tuned backends in C and oneDNN
    cuda/          tuned backends in Triton. Importing it imports Triton

To add a weight format, follow FP8: its tensor class and reference kernels go in a file of
`reference/`, its linear and experts operations in `Kernels`, and their cases in `self_test.py`.
Then list the tuned backends in `cpu/backends.py` and `cuda/__init__.py`. `models/quantization.py`
recognises the format in a config, and `models/weights.py` reads its tensors.

Of the rest of the worker, this package imports only `errors`.
"""
