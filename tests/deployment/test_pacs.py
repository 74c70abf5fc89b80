import email
import io
import os
import shutil
import socket
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
from pydicom.uid import KeyObjectSelectionDocumentStorage, generate_uid

from demur.exporters.writers import DICOM_PARTS
from demur.imaging.limits import MAX_FRAMES
from tests.deployment.studies import (
    ANSWERS,
    STENOSIS,
    get_measurement_groups,
    get_predecessor_uids,
    make_study_radiograph,
    make_study_tags,
    parse_dicom_bytes,
)
from tests.programs import ROOT, run_program, start_program, wait_until
from tests.samples import load_chest_pixels, make_sequence_item, make_simulated_clip
from tests.servers import build_environment, find_free_port, get_metric_values, run_server

SHIPPED = ROOT / "docker/orthanc"
INCOMPLETE = ("PARTIAL", "incomplete_study")


class Pacs:
    """Orthanc with the shipped configuration and script. Its storage persists across restarts."""

    def __init__(self, directory):
        self.directory = directory
        self.dicom_port = find_free_port()
        self.config = shutil.copytree(SHIPPED, directory / "config")

    @contextmanager
    def running(self, demur_url, **variables):
        port = find_free_port()
        variables |= {
            "DEMUR_URL": demur_url,
            "ORTHANC_STORAGE": self.directory / "storage",
            "ORTHANC_SCRIPT": self.config / "read_studies.py",
            "ORTHANC_STABLE_SECONDS": 1,
            "ORTHANC_DICOM_PORT": self.dicom_port,
            "ORTHANC_HTTP_PORT": port,
            "ORTHANC_PASSWORD": (password := os.urandom(16).hex()),
        }
        with (
            start_program(
                "Orthanc", self.config, env={name: str(value) for name, value in variables.items()}
            ) as self.log,
            httpx.Client(base_url=f"http://127.0.0.1:{port}", auth=("demur", password), trust_env=False) as self.rest,
        ):
            wait_until(lambda: "Orthanc has started" in self.log(), self.log)
            yield

    def enable_forwarding(self, port):
        """Replace the configuration's example modality with one on a loopback `port`."""
        path = self.config / "orthanc.json"
        example = '// "pacs": ["AE_TITLE", "pacs.hospital.example", 104]'
        path.write_text(path.read_text().replace(example, f'"pacs": ["MAIN", "127.0.0.1", {port}]'))

    def send(self, *images):
        """Store the images by C-STORE."""
        paths = [self.directory / f"{index}.dcm" for index in range(len(images))]
        for path, image in zip(paths, images, strict=True):
            path.write_bytes(image)
        run_program("dcmsend", "--call", "DEMUR", "127.0.0.1", self.dicom_port, *paths)

    def stow(self, *images):
        parts = (b"--part\r\nContent-Type: application/dicom\r\n\r\n" + image + b"\r\n" for image in images)
        headers = {"Content-Type": f"{DICOM_PARTS}; boundary=part", "Accept": "application/dicom+json"}
        return self.rest.post("/dicom-web/studies", content=b"".join([*parts, b"--part--\r\n"]), headers=headers)

    def retrieve_reports(self, study_uid):
        """Return the study's reports, found by QIDO-RS and fetched by WADO-RS."""
        reports = []
        for series in self.rest.get(f"/dicom-web/studies/{study_uid}/series?Modality=SR").json():
            url = f"/dicom-web/studies/{study_uid}/series/{series['0020000E']['Value'][0]}"
            response = self.rest.get(url, headers={"Accept": DICOM_PARTS})
            body = f"Content-Type: {response.headers['content-type']}\n\n".encode() + response.content
            reports += [
                parse_dicom_bytes(part.get_payload(decode=True))
                for part in email.message_from_bytes(body).get_payload()
            ]
        return sorted(reports, key=lambda dataset: dataset.InstanceNumber)

    def find_instances(self, study_uid, modality):
        query = {"Level": "Instance", "Query": {"StudyInstanceUID": study_uid, "Modality": modality}}
        instance_ids = self.rest.post("/tools/find", json=query).json()
        datasets = [
            parse_dicom_bytes(self.rest.get(f"/instances/{instance_id}/file").content) for instance_id in instance_ids
        ]
        return sorted(datasets, key=lambda dataset: dataset.InstanceNumber)

    def wait_for(self, text, count=1):
        wait_until(lambda: self.log().count(text) >= count, self.log)

    def wait_until_idle(self):
        """Wait until every stored study is processed. The queue is ordered, so a final lateral study marks its end."""
        wait_until(lambda: all(resource["IsStable"] for resource in self.rest.get("/studies?expand").json()))
        rejection_count = self.log().count("refused as unsupported_view")
        self.send(make_study_radiograph(make_study_tags(), ViewPosition="LL"))
        self.wait_for("refused as unsupported_view", rejection_count + 1)


@pytest.fixture
def pacs(tmp_path):
    return Pacs(tmp_path)


def test_a_study_gets_one_report_and_a_late_image_one_that_supersedes_it(server, pacs):
    tags = make_study_tags()
    clip = make_simulated_clip(patient="for the PACS")
    uid = tags["StudyInstanceUID"]
    first_radiograph = make_study_radiograph(tags)
    (expected_result,) = server.post("/predict?tau=0&heat_maps=true", content=first_radiograph).json()["results"]
    not_excluded = [{"reason": "not_validated"} for _ in expected_result["not_excluded"]]
    findings = [*expected_result["findings"].values(), *expected_result["flags"].values()]
    verdicts = [*findings, *not_excluded, expected_result["triage"]]
    request_count = sum(get_metric_values(server, "demur_requests_total"))
    with pacs.running(f"{server.base_url}/predict?tau=0&heat_maps=true&views=parasternal"):
        pacs.send(
            first_radiograph,
            make_study_radiograph(tags, ViewPosition="LL"),
            clip,
            make_study_radiograph(make_study_tags(), Modality="CT"),
        )
        pacs.wait_for("reported", 2)
        (report,) = pacs.find_instances(uid, "SR")
        *verdict_groups, lateral_group = get_measurement_groups(report)
        assert [group.get("abstention") for group in verdict_groups] == [verdict.get("reason") for verdict in verdicts]
        assert "left_out" in lateral_group
        assert len(pacs.find_instances(uid, "OT")) == 1
        assert get_measurement_groups(report)[0]["images"] == [parse_dicom_bytes(first_radiograph).SOPInstanceUID]
        (echo_report,) = pacs.find_instances(parse_dicom_bytes(clip).StudyInstanceUID, "SR")
        assert get_measurement_groups(echo_report)[0]["images"] == [parse_dicom_bytes(clip).SOPInstanceUID]

        pacs.send(first_radiograph, make_study_radiograph(tags, load_chest_pixels()[4:]))
        pacs.wait_for("reported", 3)
        pacs.wait_until_idle()

        _, later_report = pacs.find_instances(uid, "SR")
        assert get_predecessor_uids(later_report) == [(report.SeriesInstanceUID, report.SOPInstanceUID)]
        assert (len(get_measurement_groups(later_report)), len(get_measurement_groups(later_report)[0]["images"])) == (
            len(get_measurement_groups(report)),
            2,
        )
        assert len(pacs.find_instances(uid, "OT")) == 1 + 2
        # Neither the CT study nor the arrival of Demur's own objects caused a request.
        assert sum(get_metric_values(server, "demur_requests_total")) - request_count == 4
        assert sum(get_metric_values(server, "demur_skipped_files_total", code="own_output")) == 0
        assert len(pacs.rest.get("/studies").json()) == 4
        assert pacs.rest.get("/studies", auth=("demur", "")).status_code == 401
        assert [value for value in tags.values() if value in pacs.log()] == []


def rewrite_dicom(clip, transform_pixels=bytes, **tags):
    """Return `clip` uncompressed, with `tags` and `transform_pixels` applied. Orthanc can still parse the result."""
    dataset = parse_dicom_bytes(clip)
    stream = io.BytesIO()
    if dataset.file_meta.TransferSyntaxUID.is_compressed:
        dataset.decompress(generate_instance_uid=False)
    dataset.update(tags | {"PixelData": transform_pixels(dataset.PixelData)})
    dataset.save_as(stream)
    return stream.getvalue()


def test_by_dicomweb_an_unread_clip_gives_a_partial_report_and_a_transient_failure_is_retried(pacs, tmp_path):
    def make_fault_injector(fault):
        """Return a function that appends the `fault` marker of tests/faults as a clip's last element."""
        marker = f"FAULT:{fault}".encode()
        return lambda clip: rewrite_dicom(clip, DataSetTrailingPadding=bytes(2 + len(marker) % 2) + marker)

    (hang_once_path := tmp_path / "once").touch()
    faults = {
        "short": lambda clip: rewrite_dicom(clip, lambda data: data[: len(data) // 4 * 2]),
        "over a limit": lambda clip: rewrite_dicom(clip, NumberOfFrames=MAX_FRAMES + 1),
        "crashed": make_fault_injector("crash"),
        "killed": make_fault_injector("kill"),
        "timed out": make_fault_injector(f"hang:{hang_once_path}"),
    }
    normal = make_simulated_clip("PLAX", 0)
    stenotic = make_simulated_clip("PLAX", 2.2, seed=11)
    uids = {name: generate_uid() for name in (*faults, "truncated", "late")}
    clips = {name: [rewrite_dicom(clip, StudyInstanceUID=uids[name]) for clip in (normal, stenotic)] for name in uids}

    def wait_for_reports(name, count):
        wait_until(lambda: len(pacs.find_instances(uids[name], "SR")) >= count, pacs.log)
        return pacs.retrieve_reports(uids[name])

    def summarize_report(report):
        return report.CompletionFlag, get_measurement_groups(report)[0].get("abstention") or get_measurement_groups(
            report
        )[0][STENOSIS]

    with (
        run_server("--models", "echo", env=build_environment(faults=True, decoding_timeout_s=3)) as demur,
        pacs.running(f"{demur.base_url}/predict?views=parasternal"),
    ):
        # Orthanc itself rejects a file that is truncated.
        assert pacs.stow(clips["truncated"][1][:-500]).status_code == 400
        assert pacs.rest.post("/instances", content=clips["truncated"][1][:-500]).status_code == 400
        assert pacs.stow(clips["truncated"][0], clips["late"][0]).status_code == 200
        for name, inject_fault in faults.items():
            assert pacs.stow(clips[name][0], inject_fault(clips[name][1])).status_code == 200
        assert [summarize_report(report) for report in wait_for_reports("late", 1)] == [("COMPLETE", "normal")]
        for name in ("short", "over a limit", "crashed", "truncated"):
            assert summarize_report(*wait_for_reports(name, 1)) == INCOMPLETE, name

        pacs.rest.post("/instances", content=clips["late"][1][:-500])
        assert summarize_report(wait_for_reports("late", 2)[1]) == INCOMPLETE
        pacs.stow(clips["truncated"][1])
        for name in ("timed out", "truncated"):
            partial, complete = wait_for_reports(name, 2)
            assert (
                summarize_report(partial),
                complete.CompletionFlag,
                len(get_measurement_groups(complete)[0]["images"]),
            ) == (
                INCOMPLETE,
                "COMPLETE",
                2,
            )
            assert get_measurement_groups(complete)[0][STENOSIS] != "normal"
            assert get_predecessor_uids(complete) == [(partial.SeriesInstanceUID, partial.SOPInstanceUID)]
        pacs.wait_for("Demur answered 503; next attempt")
        assert pacs.find_instances(uids["killed"], "SR") == []
        assert pacs.rest.get("/dicom-web/studies", auth=("demur", "")).status_code == 401
        assert [uid for uid in uids.values() if uid in pacs.log()] == []


@contextmanager
def run_busy_proxy(server, received_keys):
    """Yield the URL of a proxy to `server` that answers its first request with 503 and its second with 429."""

    class ProxyHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            received_keys.append(self.headers["X-API-Key"])
            if len(received_keys) == 1:
                response = httpx.Response(503, json={"code": "unavailable"})
            elif len(received_keys) == 2:
                response = httpx.Response(429, headers={"Retry-After": "3"})
            else:
                headers = {name: self.headers[name] for name in ("Content-Type", "Accept")}
                response = server.post(self.path, content=b"".join(iter(self.read_chunk, b"")), headers=headers)
            self.send_response_only(response.status_code)
            for header in response.headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(response.content)

        def read_chunk(self):
            return self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]

    with HTTPServer(("127.0.0.1", 0), ProxyHandler) as proxy:
        threading.Thread(target=proxy.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}/predict"
        finally:
            proxy.shutdown()


def test_a_study_waits_through_a_restart_while_demur_is_down_or_busy_and_its_report_is_forwarded(
    server, pacs, tmp_path
):
    tags = make_study_tags()
    received_keys = []
    port = find_free_port()
    received_directory = tmp_path / "received"
    with pacs.running(f"http://127.0.0.1:{find_free_port()}/predict"):
        pacs.send(make_study_radiograph(tags))
        pacs.wait_for("ConnectionRefusedError; next attempt in 2 s")

    pacs.enable_forwarding(port)
    received_directory.mkdir()
    with (
        start_program("storescp", "--output-directory", received_directory, port),
        run_busy_proxy(server, received_keys) as url,
        pacs.running(url, DEMUR_API_KEYS="first-key, second-key"),
    ):
        pacs.wait_for("Demur answered 503; next attempt in 1 s")
        pacs.wait_for("Demur answered 429; next attempt in 3 s")
        pacs.wait_for("forwarded")
        (report,) = pacs.find_instances(tags["StudyInstanceUID"], "SR")

    assert set(received_keys) == {"first-key"}
    assert [parse_dicom_bytes(path.read_bytes()).SOPInstanceUID for path in received_directory.iterdir()] == [
        report.SOPInstanceUID
    ]


def test_a_damaged_radiograph_makes_its_study_partial_with_no_negative_by_default(server, pacs):
    tags = make_study_tags()
    damaged = rewrite_dicom(make_study_radiograph(tags), lambda data: data[: len(data) // 4 * 2])
    with pacs.running(f"{server.base_url}/predict"):
        pacs.stow(make_study_radiograph(tags), damaged).raise_for_status()
        pacs.wait_for("reported")
        (report,) = pacs.find_instances(tags["StudyInstanceUID"], "SR")
    assert report.CompletionFlag == "PARTIAL"
    assert "incomplete_study" in [group.get("abstention") for group in get_measurement_groups(report)]
    assert ANSWERS["negative"] not in [value for group in get_measurement_groups(report) for value in group.values()]


def test_a_late_rejection_note_withdraws_its_image_from_the_report(server, pacs):
    tags = make_study_tags()
    kept = make_study_radiograph(tags)
    rejected = make_study_radiograph(tags, load_chest_pixels()[4:])
    rejected_image = parse_dicom_bytes(rejected)
    reference = make_sequence_item(
        ReferencedSOPClassUID=rejected_image.SOPClassUID, ReferencedSOPInstanceUID=rejected_image.SOPInstanceUID
    )
    series = make_sequence_item(SeriesInstanceUID=rejected_image.SeriesInstanceUID, ReferencedSOPSequence=[reference])
    note = make_sequence_item(
        **tags,
        SOPClassUID=KeyObjectSelectionDocumentStorage,
        SOPInstanceUID=generate_uid(),
        SeriesInstanceUID=generate_uid(),
        Modality="KO",
        ConceptNameCodeSequence=[make_sequence_item(CodeValue="113001", CodingSchemeDesignator="DCM")],
        ContentSequence=[make_sequence_item(ValueType="IMAGE", ReferencedSOPSequence=[reference])],
        CurrentRequestedProcedureEvidenceSequence=[make_sequence_item(ReferencedSeriesSequence=[series])],
    )
    stream = io.BytesIO()
    note.file_meta = rejected_image.file_meta
    note.save_as(stream, enforce_file_format=True)
    with pacs.running(f"{server.base_url}/predict"):
        pacs.stow(kept, rejected).raise_for_status()
        pacs.wait_for("reported")
        pacs.stow(stream.getvalue()).raise_for_status()
        pacs.wait_for("reported", 2)
        earlier_report, later_report = pacs.find_instances(tags["StudyInstanceUID"], "SR")
    assert len(get_measurement_groups(earlier_report)[0]["images"]) == 2
    assert get_measurement_groups(later_report)[0]["images"] == [parse_dicom_bytes(kept).SOPInstanceUID]
    assert later_report.CompletionFlag == "COMPLETE"


def test_an_unresponsive_pacs_does_not_stall_intake_and_gets_the_reports_after_a_restart(server, pacs, tmp_path):
    port = find_free_port()
    pacs.enable_forwarding(port)
    with pacs.running(f"{server.base_url}/predict"), socket.create_server(("127.0.0.1", port)) as listener:
        listener.settimeout(120)
        pacs.send(make_study_radiograph(make_study_tags()))
        connection, _ = listener.accept()
        with connection:  # Orthanc now waits 10 s for a reply to its association request
            start_time = time.monotonic()
            pacs.stow(make_study_radiograph(make_study_tags())).raise_for_status()
            assert time.monotonic() - start_time < 5
            pacs.wait_for("reported", 2)
        pacs.wait_for("the transfer to the PACS failed; next attempt")

    received_directory = tmp_path / "received"
    received_directory.mkdir()
    with (
        start_program("storescp", "--output-directory", received_directory, port),
        pacs.running(f"{server.base_url}/predict"),
    ):
        pacs.wait_for("forwarded", 2)
    assert [parse_dicom_bytes(path.read_bytes()).Modality for path in received_directory.iterdir()] == ["SR", "SR"]
