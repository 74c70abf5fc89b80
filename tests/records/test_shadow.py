"""A shadow model's results are recorded, and its failures affect no request."""

import psutil

from demur.bundles.loading import load_bundle
from demur.records.cases import read_cases
from tests.programs import wait_until
from tests.records.toy import list_records, make_toy_radiograph, post_files, write_toy
from tests.servers import begin_upload, build_environment, get_metric_values, run_server


def test_a_shadow_that_hangs_or_crashes_fails_no_request_and_is_dropped_under_load(toy, tmp_path):
    def get_request_count(ending):
        return get_metric_values(client, "demur_shadow_requests_total", ending=ending)[0]

    def list_shadow_accessions():
        return {case.accession for case in read_cases(str(store), candidate.card).cases}

    store = tmp_path / "records.db"
    candidate = load_bundle(write_toy(tmp_path / "candidate", "candidate"))
    options = ["--models", toy, "--shadow-models", candidate.directory, "--records", store]
    with run_server(*options, env=build_environment(shadow_queue_mb=1)) as client:
        (shadow,) = (
            child for child in psutil.Process(client.process.pid).children() if "shadow" in child.cmdline()[-1]
        )
        assert shadow.nice() == 19
        shadow.suspend()
        with begin_upload(client, 1000):  # an open request, for which the shadow waits
            wait_until(lambda: get_metric_values(client, "demur_queue_depth") == [1])
            assert post_files(client, make_toy_radiograph(1))[0]["model"]["name"] == "toy"
            assert len(post_files(client, *map(make_toy_radiograph, range(100, 125)))) == 25  # over a megabyte
            assert (get_request_count("dropped"), get_request_count("recorded")) == (1, 0)
        post_files(client, make_toy_radiograph(2))
        shadow.kill()
        wait_until(lambda: get_request_count("recorded") + get_request_count("failed") == 2, client.log)
        assert get_request_count("failed") <= 1  # the request in progress, if there was one

        assert "A2" in list_shadow_accessions() <= {"A1", "A2"}
        assert {record["model"] for record in list_records(client)} == {"toy"}
        wait_until(
            lambda: sum(get_metric_values(client, "demur_recorded_verdicts", finding="edema")) == 27
        )  # refreshed in the background
        post_files(client, make_toy_radiograph(3))
        wait_until(lambda: "A3" in list_shadow_accessions())
        assert client.delete("/records?accession=A3").json()["records"] == 2
        assert "A3" not in list_shadow_accessions()
