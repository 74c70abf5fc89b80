import json
import math
import os
import runpy
import sqlite3
import subprocess
import sys
import tomllib
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks.memory import IDLE_BYTES, IDLE_DECODER_BYTES, compute_memory_budget
from demur.api.admission import SMALL_REQUEST_RESERVE_BYTES
from demur.settings import Settings
from tests.programs import ROOT, run_program
from tests.servers import find_free_port

GPU = ("--file", "docker-compose.gpu.yml")
PACS = ("--profile", "pacs")
POSTGRES = ("--profile", "postgres")
VALIDATE = ("--profile", "validate")
DEFAULT_SERVICES = {"demur", "monitoring-setup", "prometheus", "alertmanager", "grafana"}
PROFILE_SERVICES = {"pacs": "orthanc", "postgres": "postgres", "validate": "validate"}
SETTINGS = {f"DEMUR_{name.upper()}" for name in Settings.model_fields}
MANIFESTS = yaml.safe_load_all((ROOT / "docker/kubernetes.yml").read_text())
KUBERNETES = {manifest["kind"]: manifest["spec"] for manifest in MANIFESTS}
(CONTAINER,) = KUBERNETES["Deployment"]["template"]["spec"]["containers"]
POD_SETTINGS = {variable["name"]: variable["value"] for variable in CONTAINER["env"]}


def load_services(*options, **variables):
    """Return the active services of the Compose file, given command-line `options` and environment `variables`."""
    command = ["--env-file", os.devnull, "--file", "docker-compose.yml", *options, "config", "--format", "json"]
    return json.loads(run_program("docker-compose", *command, cwd=ROOT, env=variables))["services"]


@pytest.mark.parametrize("options", [(), GPU, PACS, POSTGRES, GPU + PACS + POSTGRES + VALIDATE])
def test_every_compose_variant_is_valid_confined_and_on_loopback(options):
    services = load_services(*options)
    assert set(services) == DEFAULT_SERVICES | {
        name for profile, name in PROFILE_SERVICES.items() if profile in options
    }
    for name, service in services.items():
        assert {port["host_ip"] for port in service.get("ports", [])} == (
            set() if name in ("postgres", "validate", "monitoring-setup") else {"127.0.0.1"}
        )
        assert (service["read_only"], service["cap_drop"]) == (True, ["ALL"])
        for mount in (mount for mount in service["volumes"] if mount["type"] == "bind"):
            assert (mount["read_only"], Path(mount["source"]).is_dir()) == (True, True)
        if build := service.get("build"):
            assert f" AS {build['target']}\n" in (ROOT / build["dockerfile"]).read_text()
    assert set(services["demur"]["environment"]) <= SETTINGS | {"PGPASSWORD"}
    assert (services["demur"]["environment"].get("DEMUR_DEVICE") == "cuda") == (GPU[1] in options)


@pytest.mark.parametrize("variable", ["DEMUR_MODELS", "DEMUR_SHADOW_MODELS"])
def test_a_directory_of_bundles_is_mounted_and_passed_to_the_service(variable, tmp_path):
    assert load_services()["demur"]["environment"][variable] == ""
    demur = load_services(**{variable: str(tmp_path)})["demur"]
    mounts = {mount["source"]: mount["target"] for mount in demur["volumes"]}
    assert demur["environment"][variable] == mounts[str(tmp_path)]


def test_nothing_is_stored_until_a_store_is_named_or_postgresql_has_a_password():
    assert load_services(*POSTGRES)["demur"]["environment"]["DEMUR_RECORDS"] == ""
    assert load_services(DEMUR_RECORDS="/records/a.db")["demur"]["environment"]["DEMUR_RECORDS"] == "/records/a.db"
    services = load_services(*POSTGRES, DEMUR_POSTGRES_PASSWORD="p@ss/word")
    demur = services["demur"]["environment"]
    postgres = services["postgres"]["environment"]
    assert demur["DEMUR_RECORDS"] == "postgresql://{0}@postgres/{0}".format(postgres["POSTGRES_USER"])
    assert demur["PGPASSWORD"] == postgres["POSTGRES_PASSWORD"] == "p@ss/word"


@pytest.mark.parametrize("options", [(), PACS, POSTGRES])
def test_a_service_with_a_password_is_active_under_any_profile_option(options):
    active_services = load_services(*options, DEMUR_POSTGRES_PASSWORD="a", ORTHANC_PASSWORD="b")
    assert set(active_services) == DEFAULT_SERVICES | {"orthanc", "postgres"}


def test_the_entry_point_resumes_the_only_store_and_exits_instead_of_losing_records(tmp_path):
    resolve_store = runpy.run_path(ROOT / "docker/entrypoint.py")["resolve_store"]

    def create_store(name):
        with closing(sqlite3.connect(tmp_path / name)) as connection:
            connection.execute("CREATE TABLE records (id)")

    assert resolve_store("", tmp_path) == ""
    create_store("trial.db")
    (tmp_path / "trial.db.key").write_text("key")
    assert resolve_store("", tmp_path) == str(tmp_path / "trial.db")
    assert resolve_store("off", tmp_path) == ""
    with pytest.raises(SystemExit, match="deleted with the container"):
        resolve_store("/tmp/trial.db", tmp_path)

    assert resolve_store("postgresql://host/demur", tmp_path) == "postgresql://host/demur"
    with pytest.raises(SystemExit, match="kept in PostgreSQL"):
        resolve_store("", tmp_path)

    assert resolve_store("/records/other.db", tmp_path) == "/records/other.db"
    create_store("other.db")
    with pytest.raises(SystemExit, match="several stores"):
        resolve_store("", tmp_path)


def test_a_kubernetes_update_needs_no_spare_gpu():
    assert KUBERNETES["Deployment"]["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}


def test_orthanc_gets_the_limited_keys_if_there_are_any():
    for predict_keys, expected_keys in (("", "full"), ("limited", "limited")):
        services = load_services(*PACS, DEMUR_API_KEYS="full", DEMUR_PREDICT_KEYS=predict_keys)
        assert services["orthanc"]["environment"]["DEMUR_API_KEYS"] == expected_keys


def test_prometheus_looks_for_the_services_that_compose_starts():
    config = yaml.safe_load((ROOT / "docker/prometheus/prometheus.yml").read_text())
    (job,) = config["scrape_configs"]
    (alerting,) = config["alerting"]["alertmanagers"]
    ((name, port),) = (target.split(":") for target in alerting["static_configs"][0]["targets"])
    assert [mapping["target"] for mapping in load_services()[name]["ports"]] == [int(port)]
    (lookup,) = job["dns_sd_configs"]
    (demur,) = (load_services()[name] for name in lookup["names"])
    assert int(demur["environment"]["DEMUR_METRICS_PORT"]) == lookup["port"]
    assert lookup["port"] not in [port["target"] for port in demur["ports"]]


def test_allowed_hosts_include_the_name_that_orthanc_calls_and_the_configured_names():
    services = load_services(*PACS, DEMUR_ALLOWED_HOSTS="proxy.example")
    hosts = Settings(allowed_hosts=services["demur"]["environment"]["DEMUR_ALLOWED_HOSTS"]).allowed_hosts
    assert hosts == [urlsplit(services["orthanc"]["environment"]["DEMUR_URL"]).hostname, "proxy.example"]


def test_kubernetes_opens_the_metrics_port_only_to_the_monitoring_namespace():
    pod = KUBERNETES["Deployment"]["template"]
    port = int(POD_SETTINGS["DEMUR_METRICS_PORT"])
    assert pod["metadata"]["annotations"]["prometheus.io/port"] == str(port)
    targets = {entry["name"]: entry["containerPort"] for entry in CONTAINER["ports"]}
    assert port not in [targets[entry["targetPort"]] for entry in KUBERNETES["Service"]["ports"]]
    assert KUBERNETES["NetworkPolicy"]["podSelector"]["matchLabels"] == pod["metadata"]["labels"]
    assert ["from" in rule for rule in KUBERNETES["NetworkPolicy"]["ingress"] if {"port": port} in rule["ports"]] == [
        True
    ]


def test_the_memory_limits_equal_the_formula_rounded_up():
    def compute_limit_gib(settings):
        decoder_count = int(settings["DEMUR_DECODERS"])
        admitted_bytes = Settings().max_body_bytes + SMALL_REQUEST_RESERVE_BYTES
        return math.ceil(
            (IDLE_BYTES + decoder_count * IDLE_DECODER_BYTES + compute_memory_budget(admitted_bytes, decoder_count))
            / 2**30
        )

    demur = load_services()["demur"]
    assert int(demur["mem_limit"]) == int(demur["memswap_limit"]) == compute_limit_gib(demur["environment"]) * 2**30
    assert CONTAINER["resources"]["limits"]["memory"] == f"{compute_limit_gib(POD_SETTINGS) + 2}Gi"


def test_the_image_looks_for_the_driver_where_gke_mounts_it():
    stage = (ROOT / "docker/Dockerfile").read_text().partition(" AS demur\n")[2]
    assert "ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64\n" in stage


def test_kubernetes_names_settings_and_probes_that_exist(server):
    assert set(POD_SETTINGS) <= SETTINGS
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert server.get(CONTAINER[probe]["httpGet"]["path"]).status_code == 200


def test_the_health_check_passes_only_while_the_service_answers(server):
    command = [sys.executable, ROOT / "docker/healthcheck.py"]
    ports = (server.base_url.port, find_free_port())
    checks = [subprocess.run(command, env={"DEMUR_PORT": str(port)}, capture_output=True) for port in ports]
    assert [check.returncode for check in checks] == [0, 1]


def test_the_image_pins_a_version_within_every_dependency_specifier():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / "docker/constraints.txt").read_text().splitlines()
    pins = {canonicalize_name(line.split("==")[0]): line.split("==")[1] for line in lines if "==" in line}
    extras = project["optional-dependencies"]
    for requirement in map(
        Requirement, project["dependencies"] + extras["gpu"] + extras["postgres"] + extras["validate"]
    ):
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier
    assert "torch" not in pins
    assert CONTAINER["image"].endswith(f":{project['version']}")
