"""A prediction as a FHIR R4 transaction: a DiagnosticReport for each result, with its Observations.

Each entry is a conditional create on a deterministic identifier, so a resend adds nothing. The Bundle names no patient
and no file. The accession number and the UIDs join it to the order and the images.
"""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from pydicom.sr.coding import Code

from demur.exporters import codes
from demur.exporters.identifiers import NAMESPACE, derive_result_uid, derive_uuid
from demur.schemas.results import ABSTAIN, FlatVerdict, Prediction, Reason, Result

FhirElement = dict[str, Any]

_HL7 = "http://terminology.hl7.org/CodeSystem"
_URI_SYSTEM = "urn:ietf:rfc:3986"
_SYSTEMS = {
    "SCT": "http://snomed.info/sct",
    "DCM": "http://dicom.nema.org/resources/ontology/DCM",
    "UCUM": "http://unitsofmeasure.org",
    codes.SCHEME: NAMESPACE.urn,  # Demur has no domain to name its codes under
}
_ABSENT = Code("unknown", f"{_HL7}/data-absent-reason", "Unknown")
_CATEGORY = Code("imaging", f"{_HL7}/observation-category", "Imaging")
_ACCESSION = Code("ACSN", f"{_HL7}/v2-0203", "Accession ID")


def build_fhir_bundle(prediction: Prediction, accession_system: str | None = None) -> FhirElement:
    """Return the transaction for `prediction`. `accession_system` is the URI of the accession numbers' issuer."""
    now = datetime.now(UTC).isoformat(timespec="seconds")
    # Copies of an image without tags give equal results, and a transaction must not repeat a fullUrl.
    entries = {
        entry["fullUrl"]: entry
        for result in prediction.results
        for entry in _build_result_entries(result, accession_system, now)
    }
    return {"resourceType": "Bundle", "type": "transaction", "timestamp": now, "entry": list(entries.values())}


def _build_result_entries(result: Result, accession_system: str | None, now: str) -> list[FhirElement]:
    """Return the entries of the DiagnosticReport and then of its Observations."""
    result_uid = derive_result_uid(result)
    accessions = []
    if result.accession:
        accession = {"type": _build_concept(_ACCESSION), "system": accession_system, "value": result.accession}
        accessions.append(_drop_empty_values(accession))
    common_fields = {
        "status": "preliminary",
        "basedOn": [{"type": "ServiceRequest", "identifier": accession} for accession in accessions],
        "effectiveDateTime": result.study_date,
        "issued": now,
    }
    observation_fields = _build_observation_fields(result) | common_fields
    observations = [
        _build_entry("Observation", derive_uuid(result_uid, *key).urn, content | observation_fields)
        for key, content in _iter_observations(result)
    ]
    report = {
        "conclusion": f"{result.impression} {codes.DISCLAIMER}",
        "conclusionCode": [] if result.complete else [_build_concept(codes.make_private_code(Reason.INCOMPLETE_STUDY))],
        "identifier": accessions,
        "code": _build_concept(codes.IMAGING),
        "imagingStudy": result.study_uid and [_build_uid_reference("ImagingStudy", result.study_uid)],
        "result": [{"reference": entry["fullUrl"]} for entry in observations],
    }
    return [_build_entry("DiagnosticReport", derive_uuid(result_uid).urn, report | common_fields), *observations]


def _build_observation_fields(result: Result) -> FhirElement:
    """Return the fields that all Observations of `result` have."""
    model = result.model
    instance_uid, _, _ = result.get_image_fields()
    sources = (("ImagingStudy", result.study_uid), ("Media", instance_uid))
    return {
        "category": [_build_concept(_CATEGORY)],
        "device": {"display": f"Demur, {model.name} {model.version}, trained on {model.trained_on}"},
        "derivedFrom": [_build_uid_reference(resource_type, uid) for resource_type, uid in sources if uid],
    }


def _iter_observations(result: Result) -> Iterator[tuple[tuple[str, ...], FhirElement]]:
    """Yield a key that is unique within `result` and the content of each verdict, the ratio and the priority."""
    for verdict in result.iter_reported_verdicts():
        yield ("verdict", verdict.finding), _build_verdict_content(verdict, result.get_settings().get("tau"))
    if ratio := result.get_cardiothoracic_ratio():
        quantity = _build_quantity(round(ratio.value, codes.DECIMALS), codes.RATIO_UNIT)
        yield ("ratio",), {"code": _build_concept(codes.CARDIOTHORACIC_RATIO), "valueQuantity": quantity}
    yield ("priority",), _build_coded_value(codes.PRIORITY, codes.get_priority_code(result.priority))


def _build_verdict_content(verdict: FlatVerdict, tau: float | None) -> FhirElement:
    """Return the fields for `verdict`. An abstention has no value, so it cannot be read as a negative."""
    finding = codes.get_finding_code(verdict.finding)
    if verdict.decision == ABSTAIN:
        reason = _build_concept(_ABSENT, codes.make_private_code(verdict.reason or ABSTAIN))
        content: FhirElement = {"code": _build_concept(finding), "dataAbsentReason": reason}
    else:
        content = _build_coded_value(finding, codes.get_decision_code(verdict.decision))
    values = codes.list_numeric_values(verdict)
    if verdict.uncertainty is not None and tau is not None:
        values.append((codes.TAU, tau))
    components = [
        {"code": _build_concept(concept), "valueQuantity": _build_quantity(value, codes.NO_UNITS)}
        for concept, value in values
    ]
    if side := codes.get_side_code(verdict):
        components.append(_build_coded_value(codes.LATERALITY, side))
    site = codes.get_site_code(verdict)
    return content | {
        "bodySite": site and _build_concept(site),
        "note": verdict.detail and [{"text": verdict.detail}],
        "component": components,
    }


def _build_entry(resource_type: str, urn: str, fields: FhirElement) -> FhirElement:
    """Return an entry that creates the resource unless the server has one with the identifier `urn`."""
    identifiers = [*fields.get("identifier", []), {"system": _URI_SYSTEM, "value": urn}]
    return {
        # Servers replace every occurrence of a fullUrl with the assigned URL, so it must differ from the identifier.
        "fullUrl": derive_uuid("entry", urn).urn,
        "resource": _drop_empty_values({"resourceType": resource_type, **fields, "identifier": identifiers}),
        "request": {"method": "POST", "url": resource_type, "ifNoneExist": f"identifier={_URI_SYSTEM}|{urn}"},
    }


def _drop_empty_values(fields: FhirElement) -> FhirElement:
    """Return `fields` without the nulls and empty lists that FHIR forbids."""
    return {name: value for name, value in fields.items() if value}


def _build_coded_value(name: Code, value: Code) -> FhirElement:
    return {"code": _build_concept(name), "valueCodeableConcept": _build_concept(value)}


def _build_quantity(value: float, unit: Code) -> FhirElement:
    return {"value": value, "system": _SYSTEMS[unit.scheme_designator], "code": unit.value}


def _build_concept(*equivalent_codes: Code) -> FhirElement:
    return {
        "coding": [
            {
                "system": _SYSTEMS.get(code.scheme_designator, code.scheme_designator),
                "code": code.value,
                "display": code.meaning,
            }
            for code in equivalent_codes
        ]
    }


def _build_uid_reference(resource_type: str, uid: str) -> FhirElement:
    return {"type": resource_type, "identifier": {"system": "urn:dicom:uid", "value": f"urn:oid:{uid}"}}
