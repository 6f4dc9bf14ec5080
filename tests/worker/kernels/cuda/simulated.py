"""A GPU of any size, simulated by counting the live bytes of tensors on the meta device.

The engine's own code runs at full size: its loader, profile runs and steps. Triton's launches do
nothing, since they write only to tensors that their callers have made.
"""

import json
import weakref
from functools import cache

import torch
from torch.fx.experimental import _config as fx_config
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

from denoised.worker.config.options import EngineOptions
from denoised.worker.engine import load
from denoised.worker.engine.cuda_graphs import CudaGraphRunner
from denoised.worker.kernels import cuda
from denoised.worker.kernels.interface import Kernels
from denoised.worker.kernels.platform import Platform
from tests.support.in_4_bits import dtype_of

META, GIB = torch.device("meta"), 2**30
CONTEXT_BYTES = 0.75 * GIB  # what CUDA and its libraries are taken to need for themselves
# GiB that CUDA reports for the smallest common card of each size in GB: the RTX 4060, RTX 4070,
# RTX 4080, L4, RTX 5090, L40S and H100.
CARDS = {8: 7.6, 12: 11.6, 16: 15.5, 24: 22.0, 32: 31.3, 48: 44.3, 80: 79.1}
aten = torch.ops.aten
# The vision tower selects its rows by a mask, which holds no False.
fx_config.meta_nonzero_assume_all_nonzero = True


class Card(TorchDispatchMode):
    """Like torch's allocator, it keeps what has been freed until the cache is emptied."""

    def __init__(self, gib, monkeypatch):
        super().__init__()
        self.capacity = int(gib * GIB - CONTEXT_BYTES)
        self.live = self.reserved = self.refusals = 0
        self._storages, self._graph_pool, self._largest = weakref.WeakSet(), [], {}
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (self.free, self.capacity))
        monkeypatch.setattr(torch.cuda, "empty_cache", self.empty_cache)
        monkeypatch.setattr(JITFunction, "__getitem__", lambda *_: lambda *_, **__: None)
        monkeypatch.setattr(CudaGraphRunner, "record", lambda _, work: self._record(work))
        monkeypatch.setattr(load, "choose_platform", _platform)

    @property
    def free(self):
        return self.capacity - self.reserved

    def empty_cache(self):
        self.reserved = self.live

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        # Whatever is read back is 1. To the reference sampler, that says that every row is flat.
        if operator is aten._local_scalar_dense.default and args[0].is_meta:
            return True if args[0].dtype == torch.bool else 1
        if (
            operator is aten._to_copy.default
            and args[0].is_meta
            and kwargs.get("device", META) != META
        ):
            return torch.ones(args[0].shape, dtype=args[0].dtype)
        with self:  # so that the temporary tensors of an operator that is made of others count too
            if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        result = operator(*args, **kwargs)
        outputs = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor) and x.is_meta]
        for tensor in outputs:
            self._count(tensor.untyped_storage())
        if operator in (aten.sort.default, aten.sort.stable):  # it has a second buffer of each
            self._reserve(sum(tensor.nbytes for tensor in outputs))
        return result

    def _count(self, storage):
        if storage not in self._storages:
            self._reserve(size := storage.nbytes())
            self._storages.add(storage)
            self.live += size
            weakref.finalize(storage, self._release, size)

    def _reserve(self, size):
        if self.live + size > self.capacity:
            self.refusals += 1
            raise torch.OutOfMemoryError(f"Tried to allocate {size / GIB:.2f} GiB")
        self.reserved = max(self.reserved, self.live + size)

    def _release(self, size):
        self.live -= size

    def _record(self, work):
        """The graphs' pool holds the activations of the first layers and of the first sampler."""
        if work.func not in self._largest:
            self.empty_cache()
            self._largest[work.func] = work()
            size = self.reserved - self.live
            self._graph_pool.append(torch.empty(size, dtype=torch.uint8, device=META))
        return lambda: self._largest[work.func]


def _platform(device, dtype, reference):
    backends = {} if reference else cuda.list_backends(fp8=True)
    return Platform(META, torch.bfloat16, Kernels.from_backends(backends))


class OnHost:
    """A checkpoint's tensors, which take no memory until they are copied to the card."""

    def __init__(self, shapes):
        self.shapes = shapes

    def read(self, name):
        return _hollow(self.shapes[name], dtype_of(name, self.shapes))


@cache
def _hollow(shape, dtype):
    return torch.empty((), dtype=dtype).expand(shape)


def saved(name, release, folder):
    (folder := folder / name).mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(release.config))
    (folder / "generation_config.json").write_text(json.dumps(release.generation))
    return folder


def start(name, release, folder, **options):
    """The engine for a release, with default flags but for `options`."""
    options = EngineOptions(model=str(saved(name, release, folder)), **options)
    return load.load_core(options, OnHost(release.tensors))
