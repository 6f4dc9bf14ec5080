"""One gateway with the keys `ada` and `bob`, for the tests that leave it as it is."""

import pytest

from tests.gateway.responses.sdk import connect
from tests.support.gateways import Site

MAX_FILE_BYTES, MAX_BODY_BYTES = 3_000_000, 200_000


@pytest.fixture(scope="session")
def files_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@pytest.fixture(scope="session")
def files_site(redis_url, files_folder):
    with Site(redis_url, files_folder) as site:
        yield site


@pytest.fixture(scope="session")
def files_gateway(files_site):
    limits = {"max_file_bytes": MAX_FILE_BYTES, "max_body_bytes": MAX_BODY_BYTES}
    gateway = files_site.gateway(api_key=["ada", "bob"], **limits)
    workers = [files_site.worker(wait=False), files_site.worker("parrot", "parrot", wait=False)]
    for worker in workers:
        worker.wait_until_ready()
    return gateway


@pytest.fixture(scope="session")
def ada(files_gateway):
    with connect(files_gateway, "ada") as sdk:
        yield sdk


@pytest.fixture(scope="session")
def bob(files_gateway):
    with connect(files_gateway, "bob") as sdk:
        yield sdk


@pytest.fixture
def stored(files_folder):
    """The gateway's default place for files."""
    return files_folder / "data" / "files"
