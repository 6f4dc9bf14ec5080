"""A paper's name for a parameter gets an error that gives ours."""

import pytest

from denoised.client import Client, InvalidRequest
from denoised.protocol.paper_names import PAPER_NAMES
from denoised.protocol.sampling import SamplingParams


def test_each_leads_to_a_real_parameter_and_hides_none():
    assert {paper.ours for paper in PAPER_NAMES.values()} <= SamplingParams.model_fields.keys()
    assert not PAPER_NAMES.keys() & SamplingParams.model_fields.keys()


def test_in_the_client(redis_url, queue):
    with Client(redis_url, queue) as client, pytest.raises(InvalidRequest) as caught:
        client.submit("Hello", steps=128)
    assert "Use max_denoising_steps, which counts the steps of one block." in str(caught.value)


@pytest.mark.parametrize(
    ("flag", "ours"),
    [("--gen_length=8", "--max-tokens"), ("--remasking", "--unmask-order")],
)
def test_in_the_command(flag, ours, here):
    done = here.run("generate", "Hello", flag, "8")
    assert done.returncode == 2 and f"Use {ours}" in done.stderr


def test_a_command_without_sampling_flags_gives_no_such_advice(here):
    assert "No such option: --steps" in here.run("status", "--steps", "8").stderr
