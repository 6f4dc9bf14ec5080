"""The host's work in one ordinary step of one job on the CUDA path, counted on any machine.

python -m benchmarks.step_calls

What graphs replay is left out. A GPU is idle from the read of one step's decisions to the replay of
the next pass's layers; the sampler's inputs are prepared while it works.
"""

import sys
import tempfile
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from denoised.worker.engine.cuda_graphs import CudaGraphRunner
from denoised.worker.engine.graph_checks import capture_sampler
from tests.support import cores, golden, oracles

PROMPT = list(range(5, 69)) * 2
GREEDY = {"temperature": 0, "ignore_eos": True, "snapshots": False}
MASKED = GREEDY | {"max_tokens": 128, "max_denoising_steps": 16, "accept_threshold": 1}
CANVAS = GREEDY | {"max_tokens": 256, "diffusion_eb_confidence": 1e-30}


class CallCounter(TorchDispatchMode):
    """Counts by phase. Operators and Python are counted in separate steps."""

    def __init__(self):
        super().__init__()
        self.counts, self.phase = Counter(), "idle"

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[self.phase, "views" if operator.is_view else "other operators"] += 1
        return operator(*args, **(kwargs or {}))

    def profile(self, frame, event, _):
        if event in ("call", "c_call"):
            self.counts[self.phase, "Python calls" if event == "call" else "C calls"] += 1

    def trace(self, frame, event, _):
        frame.f_trace_opcodes = True
        self.counts[self.phase, "bytecodes"] += event == "opcode"
        return self.trace


def count(core, params):
    counter, eager = CallCounter(), core.executor.runner

    class Phased(CudaGraphRunner):
        def record(self, work):
            output = work()

            def replay():
                counter.phase = "replayed"
                # The decisions must be real, or the job would end at once.
                result = output if work.func == self._hidden else work()
                counter.phase = "busy"
                return result

            return replay

        def run(self, batch):
            output = super().run(batch)
            counter.phase = "idle"
            return output

    core.executor.runner = Phased(eager.model, eager.sampler, eager.device)
    core.executor.runner.capture(256)
    capture_sampler(core.executor.runner, core.card, 256)
    core.add(cores.request(core, "job", PROMPT, **params))
    for _ in range(4):
        core.step()
    with counter:
        core.step()
    sys.setprofile(counter.profile)
    sys.settrace(counter.trace)
    rows = core.step().rows
    sys.settrace(None)
    sys.setprofile(None)
    return rows, counter.counts


def main():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        oracles.gemma(folder, canvas_length=256)
        cases = {
            "LLaDA, dual cache": (cores.load(**golden.options("llada")), MASKED),
            "DiffusionGemma": (cores.load(folder), CANVAS),
            "DiffusionGemma, sampled": (cores.load(folder), CANVAS | {"temperature": 1}),
        }
    for name, (core, params) in cases.items():
        rows, counts = count(core, params)
        print(f"{name}, {rows} rows")
        for phase in ("idle", "busy"):
            found = sorted((kind, n) for (when, kind), n in counts.items() if when == phase)
            print(f"  GPU {phase}:", ", ".join(f"{n} {kind}" for kind, n in found))


if __name__ == "__main__":
    main()
