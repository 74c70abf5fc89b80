from contextlib import closing

import pytest

from demur import Predictor
from demur.records.store import Store
from tests.records.postgres import run_cluster
from tests.records.toy import list_records, write_toy
from tests.records.trial import KEY
from tests.servers import build_environment, run_server


@pytest.fixture(scope="session")
def postgres():
    with run_cluster() as cluster:
        yield cluster


@pytest.fixture(params=["sqlite", "postgresql"])
def location(request, tmp_path):
    """The location of a store that does not exist yet."""
    if request.param == "sqlite":
        return str(tmp_path / "records.db")
    return request.getfixturevalue("postgres").create_database()


@pytest.fixture(scope="session")
def recorder():
    with Predictor(device="cpu", fingerprints=True) as predictor:
        yield predictor


@pytest.fixture
def store(location, recorder):
    with closing(Store(location, KEY)) as opened:
        opened.register_tasks(recorder.tasks)
        yield opened


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    return write_toy(tmp_path_factory.mktemp("toy") / "bundle")


@pytest.fixture(scope="session")
def _service(toy, tmp_path_factory):
    store = tmp_path_factory.mktemp("service") / "records.db"
    keys = build_environment(api_keys="reader", predict_keys="scanner")
    with run_server("--models", toy, "--models", "echo", "--records", store, env=keys) as client:
        client.headers["X-API-Key"] = "reader"
        client.store = store
        yield client


@pytest.fixture
def service(_service):
    """A server with the toy and the echo model, on an SQLite store that holds no record."""
    if record_ids := [record["id"] for record in list_records(_service) if record["study_uid"]]:
        _service.delete("/records", params={"record_id": record_ids}).raise_for_status()
    return _service
