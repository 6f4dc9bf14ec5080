"""The tiles and library calls that autotuning chooses among, and the kernels in a step."""

from functools import partial

import pytest

from tests.worker.kernels.cuda import test_triton

check = partial(test_triton.check, module="tuning")


@pytest.mark.slow
def test_every_candidate_matches_the_reference_in_bfloat16_under_the_interpreter():
    found = check("interpret_candidates", interpret=True)
    assert len(found) == 11
    for name, errors in found.items():
        assert len(errors) > 5 and max(errors.values()) < (0.04 if "fp8" in name else 0.01), name
    with_library = {name for name, errors in found.items() if "PyTorch" in errors}
    assert with_library == {"linear bfloat16", "linear fp8", "linear int4", "experts bfloat16"}


@pytest.mark.slow
def test_a_model_runs_on_what_was_measured_and_on_fused_kernels_as_it_does_without(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    untuned, first, second = check("interpret_model", "fp8", interpret=True)
    assert not untuned["logs"] and untuned["tiles"] == 0
    (measured,), (cached,) = first["logs"], second["logs"]
    assert measured["measured"] == measured["changed"] == cached["cached"] == cached["changed"] > 6
    assert first["tiles"] == second["tiles"] == 1
    assert first["error"] == second["error"] < 0.1 and untuned["error"] < 0.1


@pytest.mark.slow
def test_a_layer_launches_this_many_kernels():
    counts = check("count_launches")
    assert counts == {"llada bfloat16": 9, "llada fp8": 10, "gemma bfloat16": 14, "gemma fp8": 16}


@pytest.mark.slow
def test_an_odd_number_of_rows_compiles_nothing_more():
    assert check("compile_unpadded") == [2, 2, 2, 2]


@pytest.mark.slow
def test_one_jobs_candidates_fit_the_smallest_shared_memory_and_spill_no_register():
    found = check("compile_candidates", "89", "256", "fp8")
    assert len(found) > 12
    assert all(each["shared"] <= test_triton.SHARED_MEMORY["89"] for each in found)
    assert not [each for each in found if each["spilled"]]
