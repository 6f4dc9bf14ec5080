"""A mistake in `--defaults` is found before any model is read."""

import pytest

from denoised.worker.errors import LoadError
from tests.support import cores


@pytest.mark.parametrize(
    ("defaults", "message"),
    [
        ({"blocksize": 4}, "blocksize is not a known parameter."),
        ({"top_p": 2}, "top_p should be less than or equal to 1."),
        ({"stop": ["a", 1]}, "stop[1] should be a valid string."),
    ],
)
def test_the_fault_is_named_though_there_is_no_model(tmp_path, defaults, message):
    with pytest.raises(LoadError) as refusal:
        cores.load(tmp_path, defaults=defaults)
    assert str(refusal.value) == f"--defaults: {message}"
