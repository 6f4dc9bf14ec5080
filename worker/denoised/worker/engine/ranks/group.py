"""The all-reduce between ranks: NCCL between GPUs, and otherwise gloo."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from denoised.worker.engine.memory import unless_out_of_memory
from denoised.worker.errors import first_line
from denoised.worker.models.partition import Partition

# A rank may rightly keep the others waiting, as when it compiles a kernel. Heartbeats find a frozen
# rank and the service's watchdog a stuck pass, so an all-reduce needs no limit of its own.
_NO_TIMEOUT = timedelta(days=7)
_NCCL_VARIABLES = {
    "NCCL_SOCKET_IFNAME": "lo",  # by default it listens on an outside interface
    "NCCL_RAS_ENABLE": "0",  # its diagnostics listen on a fixed port
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",  # this would poll the store, whose file is soon removed
}

_T = TypeVar("_T")


class GroupError(Exception):
    """The ranks can no longer work together, usually because one has died."""


class Group:
    """One rank's end of the group. It leaves torch's default process group alone."""

    def __init__(self, rank: int, devices: Sequence[str]) -> None:
        self.partition = Partition(rank, len(devices), self._all_reduce)
        self.device = torch.device(devices[rank])
        self.sharers = devices.count(devices[rank])  # the ranks on this device
        # NCCL refuses two ranks on one GPU.
        self._uses_nccl = self.device.type == "cuda" and len(set(devices)) == len(devices)
        self._backend: Any = None
        self._due: deque[int] = deque()  # the sizes of the all-reduces left in this pass

    def connect(self, path: str, timeout_s: float) -> None:
        """Meet the other ranks through a file, which can be removed once all have returned."""
        rank, size = self.partition.rank, self.partition.size
        timeout = timedelta(seconds=timeout_s)
        try:
            store = dist.FileStore(path, size)  # type: ignore[attr-defined]
            store.set_timeout(timeout)
            self._backend = (_nccl if self._uses_nccl else _gloo)(store, rank, size, timeout)
            self._sum(torch.zeros(1, device=self.device)).item()  # NCCL connects at its first use
        except RuntimeError as error:
            raise GroupError(f"Rank {rank} cannot join the others: {first_line(error)}") from error

    def run_pass(
        self, work: Callable[[], _T], sizes: Iterable[int], dtype: torch.dtype
    ) -> _T | None:
        """Run `work`, which makes all-reduces of these sizes. Returns None if memory ran out.

        A rank that runs out still joins the remaining all-reduces, with zeros. So the ranks stay
        in step, and can try again, but the pass's results are wrong on all of them.
        """
        self._due = deque(sizes)
        if (result := unless_out_of_memory(work)) is None:
            while self._due:
                self._all_reduce(torch.zeros(self._due[0], dtype=dtype, device=self.device))
        assert not self._due
        return result

    def abort(self) -> None:
        """From another thread: end a wait for a dead rank, which only gloo notices by itself."""
        if self._uses_nccl and self._backend is not None:
            self._backend.abort()

    def _all_reduce(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        due = self._due.popleft()
        assert x.numel() == due
        try:
            return self._sum(x)
        except (RuntimeError, MemoryError) as error:  # half an all-reduce cannot be made up for
            raise GroupError(f"An all-reduce failed: {first_line(error)}") from error

    def _sum(self, x: Tensor) -> Tensor:
        summed, options = x if self._uses_nccl else x.cpu(), dist.AllreduceOptions()
        options.timeout = _NO_TIMEOUT
        self._backend.allreduce([summed], options).wait()
        return x if summed is x else x.copy_(summed)


def _gloo(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    # Private, but the public way to name an address is a variable for the whole process. Without
    # one, gloo listens on the address of the machine's name.
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], timeout
    return gloo(store, rank, size, options)


def _nccl(store: Any, rank: int, size: int, _: timedelta) -> Any:
    os.environ.update(_NCCL_VARIABLES)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = _NO_TIMEOUT
    return dist.ProcessGroupNCCL(store, rank, size, options)
