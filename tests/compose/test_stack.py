"""One deployment, taken through the manual's Compose commands. Each test continues from the one before it."""

import email
import io
import json
import os
import re
import signal
import subprocess

import httpx
import numpy as np
import pydicom
import pytest
from pydicom.uid import generate_uid

from tests.compose.stack import COMMAND_TIMEOUT_S, ROOT, Stack, copy_checkout, list_manual_pages
from tests.programs import find_program, wait_until
from tests.samples import load_chest_pixels, make_dicom, make_simulated_clip, make_workbook, read_public_file

pytestmark = pytest.mark.skipif(not os.environ.get("DOCKER_HOST"), reason="needs a Docker engine: set DOCKER_HOST")

DEMUR_URL = "http://127.0.0.1:8000"
PROMETHEUS_URL = "http://127.0.0.1:9090"
ALERTMANAGER_URL = "http://127.0.0.1:9093"
ORTHANC_URL = "http://127.0.0.1:8042"
DEFAULT_CONTAINERS = ["alertmanager-1", "demur-1", "grafana-1", "prometheus-1"]
REMOVE_STACK = "docker compose --profile '*' down --volumes --timeout 1"
STUDY_COUNT = 40


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    directory = tmp_path_factory.mktemp("compose") / "checkout"
    copy_checkout(directory)
    stack = Stack(directory)
    stack.run_command(REMOVE_STACK)
    yield stack
    print(stack.read_logs())
    stack.run_command(REMOVE_STACK)


@pytest.fixture(scope="module")
def client():
    """Keeps no connection open, since containers are replaced between requests."""
    with httpx.Client(timeout=120, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0)) as client:
        yield client


def make_radiograph(index):
    """Return a chest DICOM file with its own patient, study and pixels, and the accession number A<index>."""
    noise = np.random.default_rng(index).normal(0, 1, load_chest_pixels().shape)
    pixels = (load_chest_pixels() + noise).clip(0, 255).astype(np.uint8)
    uids = {"StudyInstanceUID": generate_uid(), "SeriesInstanceUID": generate_uid()}
    return make_dicom(pixels, PatientID=f"P{index}", AccessionNumber=f"A{index}", ViewPosition="PA", **uids)


def post_file(client, data, url=DEMUR_URL, **query):
    (result,) = client.post(f"{url}/predict", content=data, params=query).raise_for_status().json()["results"]
    return result


def list_accessions(client, url=DEMUR_URL):
    records = client.get(f"{url}/records", params={"limit": 1000}).raise_for_status().json()["records"]
    return sorted(record["accession"] or "" for record in records)


def query_prometheus(client, query, auth=None):
    response = client.get(f"{PROMETHEUS_URL}/api/v1/query", params={"query": query}, auth=auth)
    return [float(series["value"][1]) for series in response.raise_for_status().json()["data"]["result"]]


def test_up_on_a_fresh_checkout_answers_a_radiograph_and_an_echo_study_and_prometheus_counts_both(stack, client):
    radiograph = read_public_file("RG1_J2KI.dcm")
    if data_directory := os.environ.get("DEMUR_DATA"):
        radiograph = (ROOT / data_directory / "dicom/cr_chest_j2k.dcm").read_bytes()
    command = ["docker", "compose", "up"]
    stack.run_command("docker compose --profile '*' build")  # replaces the images of an earlier run
    with subprocess.Popen(command, cwd=stack.directory, env=stack.environment, stdin=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: client.get(f"{DEMUR_URL}/readyz").is_success)
            assert "cardiomegaly" in post_file(client, radiograph)["findings"]
            assert post_file(client, make_simulated_clip(severity=0), views="parasternal")["severity"] == "normal"
            wait_until(lambda: client.get(f"{PROMETHEUS_URL}/-/ready").is_success)
            for finding in ("cardiomegaly", "aortic_stenosis"):
                query = f'sum(demur_decisions_total{{finding="{finding}"}})'
                wait_until(lambda query=query: query_prometheus(client, query) == [1])
        finally:
            process.send_signal(signal.SIGINT)
            process.wait(COMMAND_TIMEOUT_S)
    stack.executed_commands.append(" ".join(command))


def test_the_default_stack_is_healthy_and_stores_nothing(stack, client):
    stack.run_manual_through("docker compose up")
    assert stack.list_resources("container", "--filter health=healthy") == DEFAULT_CONTAINERS
    assert client.get(f"{DEMUR_URL}/models").json()["records"] is False


def test_the_gpu_variant_runs_on_cuda(stack, client):
    command = stack.pending_commands.popleft()
    assert "docker-compose.gpu.yml" in command
    if "nvidia" not in stack.run_command("docker info --format '{{json .Runtimes}}'"):
        stack.run_command(command.replace(" up --wait", " config --quiet"))
        pytest.skip("needs an engine with the nvidia runtime: only the variant's configuration was validated")
    stack.run_command(command)
    assert '"cuda"' in client.get(f"{DEMUR_URL}/models").text


def test_sqlite_recording_continues_after_an_up_without_the_variable(stack, client):
    stack.run_manual_through("DEMUR_RECORDS=")
    post_file(client, make_radiograph(0))
    stack.run_manual_through("docker compose up")
    post_file(client, make_radiograph(1))
    assert list_accessions(client) == ["A0", "A1"]
    assert {"trial.db", "trial.db.key"} <= {path.name for path in stack.directory.with_name("demur-backup").iterdir()}


def test_the_validate_service_evaluates_and_calibrates_on_the_records_and_on_an_export(stack, client):
    audit_directory = stack.directory.with_name("audit")
    (audit_directory / "export").mkdir(parents=True)
    for index in range(2, STUDY_COUNT):
        radiograph = make_radiograph(index)
        post_file(client, radiograph)
        (audit_directory / f"export/{index}.dcm").write_bytes(radiograph)
    rows = [[f"A{index}", index % 2] for index in range(2, STUDY_COUNT)]
    sheet = make_workbook([["Accession No.", "Cardiomegaly"], *rows])
    (audit_directory / "audit.xlsx").write_bytes(sheet)
    client.post(f"{DEMUR_URL}/outcomes", content=sheet).raise_for_status()

    stack.run_manual_through("cp demur:/results")
    for name in ("report", "audit"):
        assert "cardiomegaly" in (stack.directory / "results" / name / "report.html").read_text().lower()
    assert json.loads((stack.directory / "results/candidate/card.json").read_text())["calibration"]


def test_git_ignores_what_is_copied_out_of_the_volumes(stack):
    stack.run_command("git init --quiet && docker compose cp demur:/records .")
    untracked_paths = stack.run_command("git ls-files --others --exclude-standard").splitlines()
    assert "docker-compose.yml" in untracked_paths
    assert (stack.directory / "records/trial.db.key").exists()
    assert [path for path in untracked_paths if path.startswith(("records/", "results/"))] == []


def test_two_replicas_share_postgresql_and_prometheus_finds_both(stack, client):
    stack.run_manual_through("--scale demur=2")
    urls = [DEMUR_URL, "http://127.0.0.1:8001"]
    for index, url in enumerate(urls):
        post_file(client, make_radiograph(100 + index), url)
    assert [list_accessions(client, url) for url in urls] == [["A100", "A101"]] * 2
    wait_until(lambda: query_prometheus(client, 'sum(up{job="demur"})') == [2])


def test_with_api_keys_the_metrics_need_the_monitoring_password(stack, client):
    auth = ("demur", stack.run_manual_through("/monitoring/password").strip())
    assert client.get(f"{DEMUR_URL}/metrics").status_code == 401
    for url in (f"{PROMETHEUS_URL}/api/v1/query?query=up", f"{ALERTMANAGER_URL}/api/v2/alerts"):
        assert [client.get(url, auth=value).status_code for value in (None, ("demur", "wrong"), auth)] == [
            401,
            401,
            200,
        ]
    assert "401" in stack.run_command("docker compose exec prometheus wget -O - http://demur:9464/metrics 2>&1 || true")
    grafana_setting = "docker compose exec grafana sh -c 'read value </monitoring/anonymous; echo $value'"
    assert stack.run_command(grafana_setting) == "false\n"

    client.headers["X-API-Key"] = stack.read_env_file()["DEMUR_API_KEYS"]
    assert list_accessions(client) == ["A100", "A101"]
    post_file(client, make_simulated_clip(), views="parasternal")
    query = 'sum(demur_decisions_total{finding="aortic_stenosis"})'
    wait_until(lambda: query_prometheus(client, query, auth) == [1])


def test_down_with_volumes_deletes_postgresql(stack):
    stack.run_manual_through("down --volumes")
    assert stack.list_resources("container", "--all") == []
    assert stack.list_resources("volume") == []


def test_orthanc_with_postgresql_reports_on_studies_sent_by_c_store_and_dicomweb(stack, client):
    (stack.directory / "study").mkdir()
    (stack.directory / "study/1.dcm").write_bytes(read_public_file("RG1_J2KI.dcm"))
    (stack.directory / "chest.dcm").write_bytes(make_radiograph(200))
    study_uid = pydicom.dcmread(stack.directory / "chest.dcm").StudyInstanceUID
    find_program("dcmsend")
    stack.run_manual_through("file=@chest.dcm")
    assert stack.list_resources("container") == sorted([*DEFAULT_CONTAINERS, "orthanc-1", "postgres-1"])
    auth = ("demur", stack.read_env_file()["ORTHANC_PASSWORD"])
    wait_until(lambda: client.get(f"{ORTHANC_URL}/dicom-web/series?Modality=SR", auth=auth).text.count("0020000E") == 2)

    stack.environment["STUDY_UID"] = study_uid
    (series,) = json.loads(stack.run_manual_through("Modality=SR"))
    stack.environment["SERIES_UID"] = series["0020000E"]["Value"][0]
    stack.run_manual_through("report.multipart")
    body = (stack.directory / "report.multipart").read_bytes()
    boundary = body.split()[0].removeprefix(b"--")
    (part,) = email.message_from_bytes(
        b'Content-Type: multipart/related; boundary="%s"\n\n%s' % (boundary, body)
    ).get_payload()
    report = pydicom.dcmread(io.BytesIO(part.get_payload(decode=True)))
    assert (report.StudyInstanceUID, report.CompletionFlag) == (study_uid, "COMPLETE")


def test_with_both_profiles_data_survives_down_and_up_and_down_with_volumes_leaves_none(stack, client):
    accessions = list_accessions(client)
    assert len(accessions) == 2
    stack.run_command("docker compose stop")
    assert stack.list_resources("container") == []
    stack.run_command("docker compose down")
    assert stack.list_resources("container", "--all") == []

    stack.run_command("docker compose --profile pacs up --wait")  # one profile's flag does not disable PostgreSQL
    assert list_accessions(client) == accessions
    auth = ("demur", stack.read_env_file()["ORTHANC_PASSWORD"])
    assert len(client.get(f"{ORTHANC_URL}/studies", auth=auth).json()) == 2

    stack.run_command("docker compose down --volumes")
    assert stack.list_resources("container", "--all") == []
    assert stack.list_resources("volume") == []
    assert stack.list_resources("network") == []


def test_every_compose_command_in_the_manual_has_run(stack):
    assert list(stack.pending_commands) == []
    manual = "".join(page.read_text() for page in list_manual_pages())
    inline_commands = re.findall(r"`(docker compose [^`]*)`", manual)
    readme_commands = re.findall(r"(?m)^(docker compose .*?)(?: +#.*)?$", list_manual_pages()[0].read_text())
    assert {*inline_commands, *readme_commands} <= set(stack.executed_commands)
