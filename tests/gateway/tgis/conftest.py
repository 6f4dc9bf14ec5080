import pytest

from tests.gateway.tgis.stub import Stub


@pytest.fixture(scope="session")
def tgis(gateway):
    with Stub(gateway) as stub:
        yield stub
