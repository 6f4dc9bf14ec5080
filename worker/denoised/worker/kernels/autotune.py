"""Choosing among a kernel's tiles and library calls, by timing them on the GPU at start-up.

Layers add their problems as they are built, and `Autotuner.run` then measures them. A step only
looks its choices up, so it never measures, and a CUDA graph records the choice that was made.
"""

import hashlib
import math
import tempfile
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import BaseModel
from torch import Tensor
from torch.overrides import TorchFunctionMode

from denoised.runtime.logs import logger
from denoised.runtime.machine import cache_folder
from denoised.worker.errors import LoadError, first_line
from denoised.worker.kernels.gpu import require_working_device
from denoised.worker.kernels.self_test import TOLERANCE, Inputs, coarsest_dtype

# A step takes the choice for the first of these sizes that holds its rows, or else the built-in.
ROWS = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
_LEAST_SIZE = 1 << 20  # a smaller problem's time is that of its launch
_LEAST_GAIN = 0.03  # over the built-in choice, so that noise changes nothing
_SPARE_ROWS = 3  # the check has this many rows fewer, so that its last tile is not full
_BEYOND_ROUNDING = 4  # tolerances. Trained weights may round worse than a self-test's
_ROW_ALLOWANCE = 4  # one row may be this many times further off than the whole output
_OR_SKIP = "To start without this check, give --autotune-s 0."
_AFTER_FAULT = "Start again: this cache folder now turns autotuning off, as --autotune-s 0 does."

Choice = Any  # a tile, or the name of another way to run. Its `str` identifies it
Choices = dict[int, Choice]  # by one of ROWS, wherever the built-in choice lost


def chosen_for(choices: Choices, rows: int) -> Choice | None:
    return choices.get(max(ROWS[0], 1 << (rows - 1).bit_length()))


class Workload(Inputs):
    """Random inputs that are made on the device, for a model whose jobs feed `block_size` rows."""

    def __init__(self, device: torch.device, dtype: torch.dtype, block_size: int) -> None:
        super().__init__(device, dtype)
        self.block_size = block_size
        self._generator = torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        drawn = torch.empty(shape, device=self.device, dtype=self.dtype)
        return drawn.normal_(0, scale, generator=self._generator)


class Trial(NamedTuple):
    """One set of inputs, and the two ways to compute their output."""

    run: Callable[[Choice], Tensor]
    reference: Callable[[], Tensor]


@dataclass(frozen=True)
class Problem:
    """One operation at one shape, which all the layers of that shape share."""

    name: str  # says all that its timing depends on, but for the rows
    operation: str  # the field of `Kernels`, which sets the tolerance
    size: int  # multiplications for each row
    candidates: Callable[[int], Sequence[Choice]]  # for this many rows. The first is the built-in
    trial: Callable[[Workload, int], Trial]  # of this many rows


class Tunable(ABC):
    """A kernel or a layer that has choices. Until it is marked, it takes the built-in ones."""

    @abstractmethod
    def mark(self, *args: Any, **kwargs: Any) -> None:
        """Add its problem to the autotuner. The arguments give what it cannot know of the shape."""


def mark_for_tuning(kernel: object, *shape: object) -> None:
    if isinstance(kernel, Tunable):
        kernel.mark(*shape)


class Timings(BaseModel):
    """The result for one problem and number of rows."""

    problem: str
    chosen: str
    microseconds: dict[str, float]  # of each candidate that was right


class TimingCache:
    """Results on disk. Each is a file that is replaced whole, so workers need no lock."""

    def __init__(self, setup: str) -> None:
        """`setup` is all that the results depend on: the GPU, the versions and the source."""
        self._folder, self._warned = f"autotune-{_digest(setup)}", False

    def read(self, problem: str) -> Timings | None:
        with suppress(OSError, RuntimeError, ValueError):  # if it is damaged, it is measured again
            return Timings.model_validate_json(self._path(f"{_digest(problem)}.json").read_bytes())
        return None

    def write(self, timings: Timings) -> None:
        self._write(f"{_digest(timings.problem)}.json", timings.model_dump_json(indent=2))

    def fault_file(self) -> Path | None:
        """The file that says how an earlier start's tuning left the GPU unusable, if one did."""
        with suppress(OSError, RuntimeError):
            return path if (path := self._path("fault.txt")).exists() else None
        return None

    def write_fault(self, message: str) -> None:
        self._write("fault.txt", message)

    def _write(self, name: str, text: str) -> None:
        try:
            path = self._path(name)
            path.parents[1].mkdir(mode=0o700, parents=True, exist_ok=True)
            path.parent.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as own:
                (part := Path(own, "part")).write_text(text)
                part.replace(path)
        except (OSError, RuntimeError) as error:  # a read-only home, or none
            if not self._warned:
                logger().warning("no cache for timings, so each start measures", reason=str(error))
            self._warned = True

    def _path(self, name: str) -> Path:
        return cache_folder() / self._folder / name


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


Timer = Callable[[Callable[[], object]], float]  # microseconds for one call of the work


class Autotuner:
    """The problems of one process's layers, and the choices that have been made for them."""

    def __init__(self) -> None:
        self.choices: dict[str, Choices] = {}  # by problem
        self.pending: dict[str, Problem] = {}

    def add(self, problem: Problem) -> Choices:
        """Returns the problem's choices, which `run` fills in."""
        if problem.size >= _LEAST_SIZE:
            self.pending.setdefault(problem.name, problem)
        return self.choices.setdefault(problem.name, {})

    @torch.inference_mode()
    def run(self, workload: Workload, timer: Timer, cache: TimingCache, seconds: float) -> None:
        """Settle the pending problems, and start no candidate after `seconds`. Raises LoadError."""
        if fault := cache.fault_file():  # or every restart would end in the same way
            logger().warning("autotuning is off after a GPU fault", to_retry_delete=str(fault))
            return
        started, counts = time.monotonic(), Counter({"measured": 0, "cached": 0, "left": 0})
        tasks = [
            _Task(problem, rows, workload, cache, started + seconds)
            for problem in self.pending.values()
            for rows in ROWS
        ]
        for task in sorted(tasks, key=_Task.urgency):
            try:
                outcome, choice = task.settle(timer)
            except LoadError:
                raise
            except Exception as error:  # such as a lack of memory. The built-in choice can serve
                outcome, choice = "left", task.built_in
                if not isinstance(error, TimeoutError):
                    task.warn("kernel cannot be tuned", first_line(error))
            counts[outcome] += 1
            if choice != task.built_in:
                self.choices[task.problem.name][task.rows] = choice
        logger().info(
            "kernels tuned",
            **counts,
            changed=sum(map(len, self.choices.values())),
            seconds=round(time.monotonic() - started, 1),
        )


class _Task:
    """One problem at one number of rows."""

    def __init__(
        self, problem: Problem, rows: int, workload: Workload, cache: TimingCache, deadline: float
    ) -> None:
        self.problem, self.rows = problem, rows
        self._workload, self._cache, self._deadline = workload, cache, deadline
        self._name = f"{problem.name}, {rows} rows in blocks of {workload.block_size}"
        self._candidates = {str(choice): choice for choice in problem.candidates(rows)}
        self.built_in = next(iter(self._candidates.values()))

    def urgency(self) -> tuple[bool, bool, int, bool]:
        """Known results come first, then the sizes from one job's up, and library calls last."""
        unknown, below_a_job = self._cached() is None, self.rows < self._workload.block_size
        return unknown, below_a_job, self.rows, isinstance(self.built_in, str)

    def settle(self, timer: Timer) -> tuple[str, Choice]:
        """Whether the choice was cached or measured, and the choice. Raises TimeoutError.

        A cached winner is checked again, which also compiles it before any step needs it.
        """
        cached = self._cached()  # another worker may have measured it by now
        if cached is not None and (cached == self.built_in or self._right([cached])):
            return "cached", cached
        right = self._right(list(self._candidates.values()))
        # The GPU's clock drops while Triton compiles, so all are timed together. The built-in
        # choice is last, so that a clock that is still rising cannot make it lose.
        run = self.problem.trial(self._workload, self.rows).run
        times = {str(choice): round(timer(partial(run, choice)), 2) for choice in reversed(right)}
        best = min(times, key=times.__getitem__)
        if times[best] > (1 - _LEAST_GAIN) * times[str(self.built_in)]:
            best = str(self.built_in)
        self._cache.write(timings := Timings(problem=self._name, chosen=best, microseconds=times))
        logger().debug("kernel timed", **timings.model_dump())
        return "measured", self._candidates[best]

    def warn(self, event: str, reason: str, **more: str) -> None:
        """Raises LoadError if what went wrong has left the GPU unusable."""
        try:
            require_working_device(self._name)
        except LoadError as error:
            self._cache.write_fault(str(error))
            raise LoadError(f"{error}. {_AFTER_FAULT}") from error
        logger().warning(event, problem=self._name, reason=reason, **more)

    def _cached(self) -> Choice | None:
        timings = self._cache.read(self._name)
        return timings and self._candidates.get(timings.chosen)

    def _right(self, choices: list[Choice]) -> list[Choice]:
        """Those that match the reference kernel. Raises LoadError if the built-in is far off."""
        self._check_time()
        trial, right = self.problem.trial(self._workload, self.rows - _SPARE_ROWS), []
        wanted = trial.reference()
        if not 0 < _row_norms(wanted).sum() < math.inf:
            raise ValueError("the weights give only zeros, or NaN")
        tolerance = TOLERANCE[coarsest_dtype(self.problem.operation, self._workload.dtype)]
        for choice in choices:
            self._check_time()
            try:
                with _NanInEmpty():
                    error = output_error(trial.run(choice), wanted)
            except Exception as fault:  # a compiler or a library may refuse a shape in any way
                if choice == self.built_in or isinstance(fault, torch.OutOfMemoryError):
                    raise
                self.warn("kernel candidate cannot run", first_line(fault), candidate=str(choice))
                continue
            if error <= tolerance:  # false for NaN
                right.append(choice)
            elif choice == self.built_in:
                if error <= _BEYOND_ROUNDING * tolerance:
                    raise ValueError(f"even the built-in choice is off by {error:.2g}")
                raise LoadError(
                    f"The kernel for {self._name} is off by {error:.2g}. To run without it, give "
                    f"--reference-kernels. {_OR_SKIP}"
                )
            else:
                self.warn("kernel candidate is wrong", f"off by {error:.2g}", candidate=str(choice))
        return right

    def _check_time(self) -> None:
        if time.monotonic() >= self._deadline:
            raise TimeoutError


def output_error(got: Tensor, wanted: Tensor) -> float:
    """The relative error of [rows, outputs], where one wrong row cannot hide among thousands."""
    errors, sizes = _row_norms(got - wanted), _row_norms(wanted)
    typical = sizes.square().mean().sqrt()
    whole, worst = errors.square().mean().sqrt() / typical, (errors / sizes.maximum(typical)).max()
    return float(whole.maximum(worst / _ROW_ALLOWANCE))


def _row_norms(x: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(x, dim=1, dtype=torch.float32)
    return norms


class _NanInEmpty(TorchFunctionMode):
    """Or a candidate that skips some outputs would pass, on the last one's recycled memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.empty, torch.empty_like, Tensor.new_empty) and result.is_floating_point():
            result.fill_(torch.nan)
        return result
