"""Orthanc script: sends each stable study to Demur, stores the report in that study, and forwards it to the PACS.

All state is in Orthanc's database, so a restart loses nothing. A study's metadata holds the fingerprint of the images
last sent, so the arrival of its own report does not cause another request.

Every call into the `orthanc` module holds the GIL, which the intake callback needs. No call may wait on the network.
"""

import email
import hashlib
import heapq
import json
import os
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPSConnection
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import orthanc

DEMUR_URL = urlsplit(os.environ["DEMUR_URL"])
API_KEY = os.environ.get("DEMUR_API_KEYS", "").split(",")[0].strip()
PACS_MODALITY = "pacs"  # reports are forwarded if DicomModalities has this entry

# Indices from the ranges that Orthanc reserves for users.
_STATUS_METADATA = "4711"  # "FINGERPRINT STATUS" of the study's last request
_PENDING_METADATA = "4712"  # JSON list of the study's instances that are not yet forwarded
_REJECTED_PROPERTY = 4711  # JSON object: study UID to the instance UIDs of the files that Orthanc rejected

_STUDY_UID_TAG = rb"\x20\0\x0d\0"  # little endian
_INSTANCE_UID_TAG = rb"\x08\0\x18\0"
_DEMUR_MANUFACTURER = "Demur"
_SUPPORTED_MODALITIES = {"CR", "DX", "RG", "DR", "XR", "RX", "XRAY", "X-RAY", "US", "OT", "SC", ""}
_PERMANENT_STATUS_CODES = {413, 415, 422}
# A slow or crashed decoder can cause these, so the file may be read on another attempt.
_TRANSIENT_SKIP_CODES = {"decoding_timeout", "unreadable_file", "too_large"}
_MAX_PARTIAL_ATTEMPTS = 5
_PARTIAL_RETRY_DELAY_S = int(os.environ.get("ORTHANC_STABLE_SECONDS") or 60)
_MAX_RETRY_DELAY_S = 300
_REQUEST_TIMEOUT_S = 900
_JOB_POLL_INTERVAL_S = 0.2

Resource = dict[str, Any]

_state_lock = threading.Lock()  # for read-modify-write of _PENDING_METADATA and _REJECTED_PROPERTY
_stopping = threading.Event()


class RetryableError(Exception):
    """A failure that a later attempt may not have. The message holds no patient data."""

    def __init__(self, message: str, retry_after_s: int = 0) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


@dataclass(frozen=True)
class StudyContents:
    images: list[Resource]
    key_objects: list[Resource]  # a rejection note among them withdraws the images that it references
    reports: list[Resource]  # Demur's own


@dataclass(frozen=True)
class ServiceResponse:
    status: str
    skip_codes: set[str]
    dicom_files: list[bytes]  # the report, then its heat maps


def read_study(study_id: str) -> None:
    """Request and store the study's report, unless its current images have already been read."""
    if not _is_stored(f"/studies/{study_id}"):
        return
    contents = _list_contents(study_id)
    if not contents.images:
        return
    inputs = contents.images + contents.key_objects
    missing_uids = _list_missing_uids(study_id)
    identifiers = sorted([*(instance["ID"] for instance in inputs), *missing_uids])
    fingerprint = hashlib.sha256(" ".join(identifiers).encode()).hexdigest()
    attempt = _get_next_attempt(study_id, fingerprint)
    if attempt is None:
        return

    prediction = _request_prediction(inputs, len(missing_uids), _get_instance_uids(contents.reports))
    # The report is stored last, so that its heat maps are present once it is visible.
    instance_ids = [_post_json("/instances", data)["ID"] for data in reversed(prediction.dicom_files)]
    if instance_ids and PACS_MODALITY in _get_json("/modalities"):
        with _state_lock:
            _set_pending_ids(study_id, _get_pending_ids(study_id) + instance_ids)
        forward_queue.add_study(study_id)

    status = prediction.status
    may_improve = bool(prediction.skip_codes & _TRANSIENT_SKIP_CODES)
    if may_improve:
        status += f" in part, {attempt} of {_MAX_PARTIAL_ATTEMPTS} times"
    orthanc.RestApiPut(f"/studies/{study_id}/metadata/{_STATUS_METADATA}", f"{fingerprint} {status}")
    if may_improve and attempt < _MAX_PARTIAL_ATTEMPTS:
        raise RetryableError(status, _PARTIAL_RETRY_DELAY_S)
    orthanc.LogWarning(f"Demur: study {study_id}: {status}")


def forward_study(study_id: str) -> None:
    """Send the study's pending reports and heat maps to the PACS, as an asynchronous Orthanc job."""
    if PACS_MODALITY not in _get_json("/modalities") or not _is_stored(f"/studies/{study_id}"):
        return
    pending_ids = _get_pending_ids(study_id)
    stored_ids = [instance_id for instance_id in pending_ids if _is_stored(f"/instances/{instance_id}")]
    if not stored_ids:
        return
    request = json.dumps({"Resources": stored_ids, "Synchronous": False})
    job_id = _post_json(f"/modalities/{PACS_MODALITY}/store", request)["ID"]
    state = "Pending"
    while state not in ("Success", "Failure"):
        if _stopping.wait(_JOB_POLL_INTERVAL_S):
            return
        state = _get_json(f"/jobs/{job_id}")["State"]
    if state == "Failure":
        raise RetryableError("the transfer to the PACS failed")
    with _state_lock:
        current_ids = _get_pending_ids(study_id)
        _set_pending_ids(study_id, [instance_id for instance_id in current_ids if instance_id not in pending_ids])
    orthanc.LogWarning(f"Demur: study {study_id}: forwarded")


def _get_next_attempt(study_id: str, fingerprint: str) -> int | None:
    """Return the number of the next request for the images with this `fingerprint`, or None if none is due."""
    last_fingerprint, _, status = _get_metadata(study_id).get(_STATUS_METADATA, "").partition(" ")
    if last_fingerprint != fingerprint:
        return 1
    match = re.search(r"in part, (\d+) of", status)
    if match and int(match[1]) < _MAX_PARTIAL_ATTEMPTS:
        return int(match[1]) + 1
    return None


def _list_contents(study_id: str) -> StudyContents:
    """Return the study's instances by role. Heat maps and other modalities are omitted."""
    images: list[Resource] = []
    key_objects: list[Resource] = []
    reports: list[Resource] = []
    for series in _get_json(f"/studies/{study_id}/series"):
        modality = series["MainDicomTags"].get("Modality", "").upper()
        is_from_demur = series["MainDicomTags"].get("Manufacturer") == _DEMUR_MANUFACTURER
        if is_from_demur and modality == "SR":
            reports += _get_json(f"/series/{series['ID']}/instances")
        elif not is_from_demur and modality in _SUPPORTED_MODALITIES:
            images += _get_json(f"/series/{series['ID']}/instances")
        elif modality == "KO":
            key_objects += _get_json(f"/series/{series['ID']}/instances")
    return StudyContents(images, key_objects, reports)


def _list_missing_uids(study_id: str) -> list[str]:
    """Return the UIDs of the study's files that Orthanc rejected and has not received intact since."""
    study_uid = _get_json(f"/studies/{study_id}")["MainDicomTags"]["StudyInstanceUID"]
    rejected_uids = _get_rejected_uids().get(study_uid)
    if not rejected_uids:
        return []
    return list(set(rejected_uids) - set(_get_instance_uids(_get_json(f"/studies/{study_id}/instances"))))


def _get_rejected_uids() -> dict[str, list[str]]:
    return dict(json.loads(orthanc.GetGlobalProperty(_REJECTED_PROPERTY, "{}")))


def _get_instance_uids(instances: list[Resource]) -> list[str]:
    return [instance["MainDicomTags"]["SOPInstanceUID"] for instance in instances]


def _get_metadata(study_id: str) -> dict[str, str]:
    return dict(_get_json(f"/studies/{study_id}/metadata?expand"))


def _get_pending_ids(study_id: str) -> list[str]:
    return list(json.loads(_get_metadata(study_id).get(_PENDING_METADATA, "[]")))


def _set_pending_ids(study_id: str, instance_ids: list[str]) -> None:
    orthanc.RestApiPut(f"/studies/{study_id}/metadata/{_PENDING_METADATA}", json.dumps(instance_ids))


def _scan_uids(data: bytes, tag: bytes) -> list[str]:
    """Return every value of `tag`, nested ones included, in a file that cannot be parsed."""
    return [uid.decode() for uid in re.findall(tag + rb"(?:UI.\0|.\0\0\0)([0-9.]+)", data, re.DOTALL)]


def _is_parsable(data: bytes) -> bool:
    with suppress(orthanc.OrthancException, ValueError):
        return bool(orthanc.DicomBufferToJson(data, orthanc.DicomToJsonFormat.SHORT, orthanc.DicomToJsonFlags.NONE, 1))
    return False


def _is_stored(path: str) -> bool:
    """Return whether the REST resource exists. A user can delete it while it is queued."""
    with suppress(orthanc.OrthancException, ValueError):
        return bool(_get_json(path))
    return False


def _get_json(path: str) -> Any:
    return json.loads(orthanc.RestApiGet(path))


def _post_json(path: str, body: bytes | str) -> Any:
    return json.loads(orthanc.RestApiPost(path, body))


def _build_query(superseded_uids: list[str]) -> str:
    """Return DEMUR_URL's query with `supersedes`, and with `group=study` unless it sets `group`."""
    parameters = parse_qsl(DEMUR_URL.query, keep_blank_values=True)
    if "group" not in dict(parameters):
        parameters.append(("group", "study"))
    return urlencode(parameters + [("supersedes", uid) for uid in superseded_uids])


def _request_prediction(inputs: list[Resource], missing_count: int, superseded_uids: list[str]) -> ServiceResponse:
    """POST `inputs` to Demur. Raises `RetryableError` unless it reports or refuses the study itself."""
    boundary = secrets.token_hex(16)
    headers = {
        "Content-Type": f"multipart/form-data; boundary={boundary}",
        "Accept": 'multipart/related; type="application/dicom"',
    }
    if API_KEY:
        headers["X-API-Key"] = API_KEY
    target = f"{DEMUR_URL.path}?{_build_query(superseded_uids)}"
    connection_class = HTTPSConnection if DEMUR_URL.scheme == "https" else HTTPConnection
    with closing(connection_class(DEMUR_URL.netloc, timeout=_REQUEST_TIMEOUT_S)) as connection:
        connection.connect()
        # Demur may refuse before the upload ends. Its response still gives the cause.
        with suppress(ConnectionError):
            connection.request("POST", target, _stream_form(inputs, missing_count, boundary), headers)
        response = connection.getresponse()
        body = response.read()

    if response.status == 200:
        message = email.message_from_bytes(f"Content-Type: {response.headers['Content-Type']}\n\n".encode() + body)
        payloads = (part.get_payload(decode=True) for part in message.walk())
        skip_codes = set(response.headers.get("Demur-Skipped-Codes", "").split(", "))
        return ServiceResponse("reported", skip_codes, [payload for payload in payloads if isinstance(payload, bytes)])
    if response.status in _PERMANENT_STATUS_CODES:
        problem = json.loads(body)
        # An invalid option is a configuration error, so the study is retried until that is corrected.
        if problem["code"] != "invalid_parameter":
            skip_codes = {skipped_file["code"] for skipped_file in problem.get("skipped", [])}
            return ServiceResponse(f"refused as {problem['code']}", skip_codes, [])
    retry_after = response.headers.get("Retry-After", "")
    raise RetryableError(f"Demur answered {response.status}", int(retry_after) if retry_after.isdigit() else 0)


def _stream_form(inputs: list[Resource], missing_count: int, boundary: str) -> Iterator[bytes]:
    """Yield the multipart body, one image at a time. A missing image is an empty file, which Demur counts as unread."""
    for filename in [instance["ID"] for instance in inputs] + [""] * missing_count:
        yield f'--{boundary}\r\nContent-Disposition: form-data; name="file"; filename="{filename}"\r\n\r\n'.encode()
        if filename:
            yield orthanc.GetDicomForInstance(filename)
        yield b"\r\n"
    yield f"--{boundary}--\r\n".encode()


class RetryQueue:
    """Calls `process_study` for each queued study in one thread. A failure requeues it with exponential backoff."""

    def __init__(self, process_study: Callable[[str], None]) -> None:
        self._process_study = process_study
        self._heap: list[tuple[float, str, int]] = []  # due time, study id, last delay in seconds
        self._condition = threading.Condition()

    def start(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def add_study(self, study_id: str, delay_s: int = 0) -> None:
        with self._condition:
            heapq.heappush(self._heap, (time.monotonic() + delay_s, study_id, delay_s))
            self._condition.notify()

    def _pop_due_study(self) -> tuple[str, int]:
        with self._condition:
            while not self._heap or self._heap[0][0] > time.monotonic():
                self._condition.wait(self._heap[0][0] - time.monotonic() if self._heap else None)
            return heapq.heappop(self._heap)[1:]

    def _run(self) -> None:
        while True:
            study_id, last_delay_s = self._pop_due_study()
            if _stopping.is_set():
                return
            try:
                self._process_study(study_id)
            except RetryableError as error:
                self._schedule_retry(study_id, str(error), max(2 * last_delay_s, error.retry_after_s))
            except Exception as error:
                # Only the type is logged, because the message may quote a tag.
                self._schedule_retry(study_id, type(error).__name__, 2 * last_delay_s)

    def _schedule_retry(self, study_id: str, cause: str, delay_s: int) -> None:
        delay_s = min(max(delay_s, 1), _MAX_RETRY_DELAY_S)
        orthanc.LogWarning(f"Demur: study {study_id}: {cause}; next attempt in {delay_s} s")
        self.add_study(study_id, delay_s)


def handle_change(change_type: int, level: int, resource_id: str) -> None:
    if change_type == orthanc.ChangeType.ORTHANC_STARTED:
        # A study that was queued or not yet stable at the last shutdown gets no further event.
        study_ids = _get_json("/studies")
        for queue in (read_queue, forward_queue):
            for study_id in study_ids:
                queue.add_study(study_id)
            queue.start()
    elif change_type == orthanc.ChangeType.STABLE_STUDY:
        read_queue.add_study(resource_id)
    elif change_type == orthanc.ChangeType.ORTHANC_STOPPED:
        _stopping.set()


def handle_received_instance(data: bytes, origin: int) -> tuple[int, None]:
    """Record a truncated file that Orthanc will reject, so that its study is not reported as complete."""
    # C-STORE and STOW-RS reject such a file before any script is called, and inform only the sender.
    if origin == orthanc.InstanceOrigin.REST_API and not _is_parsable(data):
        instance_uids = _scan_uids(data, _INSTANCE_UID_TAG)[:1]
        for study_uid in _scan_uids(data, _STUDY_UID_TAG):
            with _state_lock:
                rejected_uids = _get_rejected_uids()
                rejected_uids[study_uid] = list({*rejected_uids.get(study_uid, []), *instance_uids})
                orthanc.SetGlobalProperty(_REJECTED_PROPERTY, json.dumps(rejected_uids))
            with suppress(orthanc.OrthancException, ValueError):  # the study may not exist yet
                study_id = orthanc.LookupStudy(study_uid)
                if _get_json(f"/studies/{study_id}")["IsStable"]:
                    read_queue.add_study(study_id)
    return orthanc.ReceivedInstanceAction.KEEP_AS_IS, None


read_queue = RetryQueue(read_study)
forward_queue = RetryQueue(forward_study)
orthanc.RegisterOnChangeCallback(handle_change)
orthanc.RegisterReceivedInstanceCallback(handle_received_instance)
