"""How a choice is made and kept. Candidates are plain functions, and the timer reads a table."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from structlog.testing import capture_logs

from denoised.worker.errors import LoadError
from denoised.worker.kernels import autotune
from denoised.worker.kernels.autotune import ROWS, Autotuner, Problem, TimingCache, Trial, Workload
from tests.support import cores, golden


def doubled(x):
    return x + x


def refuses(x):
    raise RuntimeError("out of resource: shared memory")


def out_of_memory(x):
    raise torch.OutOfMemoryError("Tried to allocate 1 GiB")


def skips_a_row(x):
    x + x  # whose memory the allocator may hand out next
    out = torch.empty_like(x)
    out[1:] = 2 * x[1:]
    return out


def skips_a_ragged_end(x):
    return torch.cat([2 * x[: len(x) // 8 * 8], 0 * x[len(x) // 8 * 8 :]])


WAYS = {"built in": (doubled, 100), "slow": (doubled, 150), "fast": (doubled, 50)}


class Start:
    """A worker's start. `ways` gives each candidate's function and microseconds."""

    def __init__(self, ways=WAYS, setup="a card", seconds=60, block=16, size=1 << 20, dtype=None):
        self.ways, self.ran, self.timed, tuner = ways, [], [], Autotuner()
        self.choices = tuner.add(Problem("twice", "linear", size, lambda _: [*ways], self.trial))
        workload = Workload(torch.device("cpu"), dtype or torch.float32, block)
        tuner.run(workload, self.timer, TimingCache(setup), seconds)

    def trial(self, workload, rows):
        x = workload.normal(rows, 4)

        def run(way):
            self.ran.append((way, rows))
            return self.ways[way][0](x)

        return Trial(run, lambda: 2 * x)

    def timer(self, work):
        work()
        self.timed.append(self.ran[-1])
        return self.ways[self.ran[-1][0]][1]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path


@pytest.fixture
def logs():
    with capture_logs() as captured:
        yield captured


def warnings(logs):
    return {log["event"] for log in logs if log["log_level"] == "warning"}


def everywhere(way):
    return dict.fromkeys(ROWS, way)


def test_the_fastest_wins_unless_its_gain_could_be_noise():
    assert Start().choices == everywhere("fast")
    assert Start(WAYS | {"fast": (doubled, 98)}, setup="another card").choices == {}


def test_a_step_takes_the_choice_for_the_next_size_up():
    choices = {rows: f"for {rows}" for rows in ROWS}
    found = [autotune.chosen_for(choices, rows) for rows in (1, 16, 17, 320, 4096, 4097)]
    assert found == ["for 16", "for 16", "for 32", "for 512", "for 4096", None]


@pytest.mark.parametrize(
    "fault", [lambda x: 2.01 * x, lambda x: x * torch.nan, skips_a_row, skips_a_ragged_end, refuses]
)
def test_a_faulty_candidate_is_never_timed(fault, logs):
    start = Start(WAYS | {"faulty": (fault, 1)})
    assert start.choices == everywhere("fast")
    assert {way for way, _ in start.timed} == set(WAYS)
    said = "cannot run" if fault is refuses else "is wrong"
    assert warnings(logs) == {f"kernel candidate {said}"}


def test_one_wrong_row_among_thousands_is_found(logs):
    def loses_a_row(x):
        return 2 * x * (torch.arange(len(x)) != x.norm(dim=1).argsort()[len(x) // 2])[:, None]

    start = Start(WAYS | {"faulty": (loses_a_row, 1)}, dtype=torch.bfloat16)
    assert start.choices == everywhere("fast")
    assert warnings(logs) == {"kernel candidate is wrong"}


def test_rounding_passes_in_rows_that_are_far_larger_or_smaller_than_the_rest():
    wanted = torch.randn(4096, 64, generator=torch.Generator().manual_seed(0))
    wanted[0], wanted[1] = 0, 100 * wanted[1]
    assert autotune.output_error(1.01 * wanted + 1e-6, wanted) == pytest.approx(0.01, rel=0.01)


def test_a_clock_that_is_still_rising_does_not_make_the_built_in_choice_lose():
    class Cold(Start):
        def timer(self, work):
            return super().timer(work) * (2 if len(self.timed) % 2 else 1)

    assert Cold({"built in": (doubled, 100), "slow": (doubled, 150)}).choices == {}


def test_a_wrong_built_in_kernel_stops_the_start():
    with pytest.raises(LoadError, match=r"twice, 16 rows.* is off by 0\.5.*--reference-kernels"):
        Start(WAYS | {"built in": (lambda x: x, 100)})


def test_nothing_is_chosen_where_even_the_built_in_kernel_rounds_too_much(logs):
    assert Start(WAYS | {"built in": (lambda x: 2.0002 * x, 100)}).choices == {}
    assert warnings(logs) == {"kernel cannot be tuned"}


def test_a_candidate_that_breaks_the_gpu_stops_only_one_start(monkeypatch, home, logs):
    def synchronize():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    with pytest.raises(LoadError, match=r"illegal memory access.*--autotune-s 0"):
        Start(WAYS | {"faulty": (refuses, 1)})
    assert Start(WAYS | {"faulty": (refuses, 1)}).ran == []
    (said,) = home.rglob("fault.txt")
    assert logs[-1]["to_retry_delete"] == str(said) and "twice, 16 rows" in said.read_text()
    assert Start(setup="another card").choices == everywhere("fast")
    said.unlink()
    assert Start().choices == everywhere("fast")


@pytest.mark.parametrize("options", [{}, {"autotune_s": 0}, {"autotune_s": 300}])
def test_time_that_is_given_to_autotuning_on_a_cpu_gets_a_warning(options, logs):
    cores.load(**golden.options("llada2"), reference_kernels=True, **options)
    assert any("--autotune-s" in event for event in warnings(logs)) == any(options.values())


def test_a_lack_of_memory_keeps_the_built_in_choice_and_is_not_remembered(logs):
    assert Start(WAYS | {"fast": (out_of_memory, 50)}).choices == {}
    assert warnings(logs) == {"kernel cannot be tuned"}
    assert Start().choices == everywhere("fast")


def test_a_small_problem_is_not_measured():
    assert Start(size=1000).ran == []


def test_a_second_start_only_checks_the_winners_and_another_setup_measures_again():
    Start()
    again = Start()
    assert again.choices == everywhere("fast")
    assert not again.timed and {way for way, _ in again.ran} == {"fast"}
    assert Start(WAYS | {"slow": (doubled, 5)}, setup="another card").choices == everywhere("slow")


def test_a_cached_winner_that_is_wrong_or_gone_is_not_used():
    Start()
    spoiled = {"fast": (skips_a_row, 50), "slow": (doubled, 70)}
    assert Start(WAYS | spoiled).choices == everywhere("slow")
    assert Start({"built in": WAYS["built in"]}).choices == {}


def test_time_runs_out_between_candidates_and_the_next_start_goes_on(monkeypatch, logs):
    now = [0]

    def takes_a_second(x):
        now[0] += 1
        return x + x

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    ways = {name: (takes_a_second, microseconds) for name, (_, microseconds) in WAYS.items()}
    assert list(Start(ways, seconds=13, block=256).choices) == [256, 512]  # one job's size first
    assert now[0] == 13
    assert list(Start(ways, seconds=14, block=256).choices) == [256, 512, 1024, 2048]
    summaries = [log for log in logs if log["event"] == "kernels tuned"]
    counts = [(log["measured"], log["cached"], log["left"]) for log in summaries]
    assert counts == [(2, 0, 7), (2, 2, 5)] and not warnings(logs)


@pytest.mark.parametrize("damage", [b"", b'{"chosen": "sl', b"\xff\xfe", b"[]", b'{"chosen": []}'])
def test_a_damaged_result_is_measured_again_and_replaced(home, damage):
    Start()
    next(home.rglob("*.json")).write_bytes(damage)
    again = Start()
    assert again.choices == everywhere("fast") and len(again.timed) == len(WAYS)
    assert not Start().timed


def test_a_folder_that_cannot_be_written_costs_one_warning(home, logs):
    (home / "denoised").touch()  # a mode would not stop root
    assert Start().choices == everywhere("fast")
    assert [log["log_level"] for log in logs].count("warning") == 1


def test_workers_that_start_together_leave_whole_results(home, logs):
    with ThreadPoolExecutor(4) as pool:
        starts = list(pool.map(lambda _: Start(), range(4)))
    assert all(start.choices == everywhere("fast") for start in starts) and not warnings(logs)
    assert len(list(home.glob("denoised/*/*"))) == len(ROWS) and not Start().timed
