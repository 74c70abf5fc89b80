import os
from pathlib import Path

import pytest
from hypothesis import settings

from demur import Predictor
from demur_training.echo.simulator.studies import simulate_studies
from tests.browsers import launch_chromium
from tests.bundles import write_flagging_bundle
from tests.compilation_cache import CachingCore
from tests.servers import RESAMPLES, run_server
from tests.service.exports import write_mixed_export

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

collect_ignore = ["compose"]  # collected only when named on the command line, as by `make test-compose`

# Tests that train, export or install, or that start a program other than the shared servers. Mark others with
# pytest.mark.slow.
SLOW_PATHS = ("deployment/*", "importers/*", "training/*pipeline*")
SLOW_MODULES = {
    *("auth", "batches", "cli", "client_processes", "damaged_input", "decoder_pool", "echo_views", "erasure", "gpu"),
    *("http_protocol", "imports", "install", "memory", "migration", "overload", "packing", "precision", "privacy"),
    *("research_api", "routes", "stills", "trainer", "validation"),
}
SLOW_FIXTURES = {"browser", "flagging_server", "postgres", "real_data", "site_model", "study_batches"}
SLOW_CALLS = {"run_demur", "run_demur_train", "run_server"}
LONGEST_PATHS = ("importers/*", "training/*pipeline*", "training/*stills*", "training/*validation*")


def pytest_configure(config):
    """Register the `slow` marker, and pin each xdist worker to its own cores so that thread pools do not contend."""
    config.addinivalue_line("markers", "slow: left out of `make test-quick`")
    if worker_name := os.environ.get("PYTEST_XDIST_WORKER"):
        cores = sorted(os.sched_getaffinity(0))
        worker_count = int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        os.sched_setaffinity(0, cores[int(worker_name.removeprefix("gw")) :: worker_count] or cores)


def is_slow(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else []
    uses_postgresql = any(isinstance(value, str) and value == "postgresql" for value in parameters)
    return (
        uses_postgresql
        or any(map(item.path.match, SLOW_PATHS))
        or item.path.stem.removeprefix("test_") in SLOW_MODULES
        or not SLOW_FIXTURES.isdisjoint(item.fixturenames)
        or not SLOW_CALLS.isdisjoint(item.function.__code__.co_names)
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the slow tests, and schedule the longest files first so that both workers finish together."""
    for item in filter(is_slow, items):
        item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: not any(map(item.path.match, LONGEST_PATHS)))


@pytest.fixture(scope="session", autouse=True)
def cached_compilation():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("demur.inference.graphs.create_core", CachingCore)
        yield


@pytest.fixture(scope="module", autouse=True)
def few_resamples():
    """Reduce the bootstrap's resample count, which dominates the time of a small report."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("demur_training.evaluation.metrics._RESAMPLES", RESAMPLES)
        yield


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("DEMUR_DATA"):
        pytest.skip("needs the real data sets: set DEMUR_DATA")
    return Path(os.environ["DEMUR_DATA"]).resolve()


@pytest.fixture(scope="session")
def predictor():
    return Predictor(device="cpu")


@pytest.fixture(scope="session")
def server():
    with run_server() as client:
        yield client


@pytest.fixture(scope="session")
def flagging_server(tmp_path_factory):
    with run_server("--models", write_flagging_bundle(tmp_path_factory.mktemp("flagging"))) as client:
        yield client


@pytest.fixture(scope="session")
def studies(tmp_path_factory):
    """A directory of simulated echo studies, from a seed that no shipped model was trained on."""
    directory = tmp_path_factory.mktemp("studies")
    simulate_studies(directory, studies=24, seed=901)
    return directory


@pytest.fixture(scope="session")
def export(tmp_path_factory):
    return write_mixed_export(tmp_path_factory.mktemp("export"))


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as launched:
        yield launched
