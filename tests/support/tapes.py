"""A CUDA graph's rules on the CPU: a tape of calls, replayed with none of the Python between them.

Every number and every tensor's address is fixed when the tape is recorded, so work that depends on
anything else on the host gives wrong results. Work that would wait for a GPU raises.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_INDEXING = (aten.index, aten.index_put_, aten.index_put)


class Tape(TorchDispatchMode):
    def __init__(self, work):
        super().__init__()
        self.calls, self._in_kernel = [], False
        with self:
            self.output = work()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if self._in_kernel:
            return operator(*args, **(kwargs or {}))
        assert not _needs_the_host(operator, args), f"{operator} cannot be captured"
        result = self.add(operator, args, kwargs or {})
        assert not isinstance(result, int | float), f"{operator} reads from the device"
        return result

    def add(self, call, args, kwargs):
        self._in_kernel = True
        result = call(*args, **kwargs)
        self._in_kernel = False
        self.calls.append((call, args, kwargs, result))
        return result

    def replay(self):
        for call, args, kwargs, recorded in self.calls:
            fresh = call(*args, **kwargs)
            for old, new in zip(tree_leaves(recorded), tree_leaves(fresh), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        return self.output


def _needs_the_host(operator, args):
    """It uploads a value, or its result's shape depends on one."""
    if operator.overloadpacket in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return operator is aten.lift_fresh.default or torch.Tag.dynamic_output_shape in operator.tags


def as_one_kernel(call):
    """A tape repeats this call as a whole, as a graph does a Triton kernel."""

    def launch(*args, **kwargs):
        tape = _get_current_dispatch_mode()
        return tape.add(call, args, kwargs) if isinstance(tape, Tape) else call(*args, **kwargs)

    return launch


def record(work):
    """For `CudaGraphRunner.record`. To save time, only the graphs that get used are recorded."""
    tape = None

    def replay():
        nonlocal tape
        if tape:
            return tape.replay()
        tape = Tape(work)
        return tape.output

    return replay
