"""Runs Prometheus and Alertmanager on the shipped configuration, with other addresses, paths and intervals."""

import json
import math
import re
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import yaml

from tests.programs import ROOT, run_program, start_program, wait_until
from tests.servers import find_free_port

SHIPPED = ROOT / "docker/prometheus"
RULES = [rule for group in yaml.safe_load((SHIPPED / "rules.yml").read_text())["groups"] for rule in group["rules"]]
DASHBOARD = json.loads((ROOT / "docker/grafana/dashboards/demur.json").read_text())
MONITORING_PASSWORD = "monitoring-password"
_RECORDS_METRIC_PATTERN = re.compile("demur_(outcomes|record|observed|promised|too_few)")


@contextmanager
def run_prometheus(directory, targets, alertmanagers=()):
    """Start Prometheus, and yield a client of its API once every target has been scraped."""
    directory = shutil.copytree(SHIPPED, directory / "prometheus")
    config_path = directory / "prometheus.yml"
    (directory / "password").write_text(MONITORING_PASSWORD)
    config_path.write_text(config_path.read_text().replace("/monitoring/", f"{directory}/"))
    run_program("promtool", "check", "config", config_path)
    config = yaml.safe_load(config_path.read_text())
    address = f"127.0.0.1:{find_free_port()}"
    (job,) = config["scrape_configs"]
    (alerting,) = config["alerting"]["alertmanagers"]
    del job["dns_sd_configs"]
    job["static_configs"] = [{"targets": targets}]
    alerting["static_configs"] = [{"targets": list(alertmanagers)}]
    config["global"] |= {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config_path.write_text(yaml.safe_dump(config))
    options = ["--config.file=prometheus.yml", f"--web.listen-address={address}", "--rules.alert.resend-delay=1s"]
    options.append("--storage.tsdb.path=data")  # Debian's default directory holds the data of earlier runs
    with (
        start_program("prometheus", *options, cwd=directory) as log,
        httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False) as client,
    ):
        wait_until(lambda: client.get("/rules").is_success and query_values(client, "up") == [1] * len(targets), log)
        yield client


def query_values(prometheus, query):
    """Return the values of an instant query, without NaNs."""
    body = prometheus.get("/query", params={"query": query}).json()
    assert body["status"] == "success", (query, body)
    return [value for series in body["data"]["result"] if not math.isnan(value := float(series["value"][1]))]


def assert_panels_have_data(prometheus, *, of_records):
    """Check the dashboard's queries on the records' metrics if `of_records`, and otherwise all the others."""
    (variable,) = DASHBOARD["templating"]["list"]
    for target in (target for panel in DASHBOARD["panels"] for target in panel["targets"]):
        if bool(_RECORDS_METRIC_PATTERN.search(target["expr"])) == of_records:
            query = re.sub(r"\$__\w+", "10m", target["expr"]).replace("$finding", variable["allValue"])
            wait_until(lambda query=query: query_values(prometheus, query), query.__str__)
            (first_series, *_) = prometheus.get("/query", params={"query": query}).json()["data"]["result"]
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= set(first_series["metric"]), query


def assert_rules_have_data(prometheus, *, of_records):
    """Check that the rules' selectors match series, filtered like the panels, and that every rule evaluates."""
    for selector in {match for rule in RULES for match in re.findall(r"[\w:]*demur_[\w:]+(?:{.*?})?", rule["expr"])}:
        if bool(_RECORDS_METRIC_PATTERN.search(selector)) == of_records:
            wait_until(lambda selector=selector: query_values(prometheus, selector), selector.__str__)

    def get_rule_health():
        groups = prometheus.get("/rules").json()["data"]["groups"]
        return [rule["health"] for group in groups for rule in group["rules"]]

    wait_until(lambda: "unknown" not in get_rule_health())  # the groups' first evaluations are staggered
    assert get_rule_health() == ["ok"] * len(RULES)


@contextmanager
def run_alertmanager(directory):
    """Start Alertmanager with its example webhook. Yield its address, and a list that collects the alerts' labels."""
    received_labels = []
    address = f"127.0.0.1:{find_free_port()}"

    class WebhookHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            received_labels.extend(alert["labels"] for alert in body["alerts"])
            self.send_response_only(204)
            self.end_headers()

    shipped_path = ROOT / "docker/alertmanager/alertmanager.yml"
    config_path = directory / "alertmanager.yml"
    config_path.write_text(re.sub(r"(?m)^( +)# ", r"\1", shipped_path.read_text()))
    run_program("amtool", "check-config", shipped_path, config_path)
    config = yaml.safe_load(config_path.read_text())
    with HTTPServer(("127.0.0.1", 0), WebhookHandler) as webhook:
        threading.Thread(target=webhook.serve_forever, daemon=True).start()
        config["route"]["group_wait"] = "0s"
        (receiver,) = config["receivers"]
        del receiver["email_configs"]
        receiver["webhook_configs"][0]["url"] = f"http://127.0.0.1:{webhook.server_port}"
        config_path.write_text(yaml.safe_dump(config))
        options = [f"--config.file={config_path}", f"--storage.path={directory}", f"--web.listen-address={address}"]
        try:
            with start_program("prometheus-alertmanager", *options, "--cluster.listen-address="):
                yield address, received_labels
        finally:
            webhook.shutdown()
