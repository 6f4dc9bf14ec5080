import pytest

from tests.gateway.responses.sdk import connect


@pytest.fixture(scope="session")
def responses_sdk(gateway):
    with connect(gateway) as sdk:
        yield sdk


@pytest.fixture
def responses(responses_sdk):
    return responses_sdk.responses
