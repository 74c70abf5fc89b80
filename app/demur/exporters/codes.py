"""Codes for DICOM and FHIR reports: from SNOMED CT or DICOM where one exists, and otherwise from a private scheme."""

from pydicom.sr.coding import Code

from demur.schemas.results import ECHO_FINDING, Decision, FlatVerdict, Priority, Side, Zone
from demur.tasks.impression import PLEURAL_FINDINGS

SCHEME = "99DEMUR"
DECIMALS = 4  # of a report's numbers
RESEARCH_ONLY = "For research use only. Not a medical device."
DISCLAIMER = f"Looks for the findings in this report and no others. {RESEARCH_ONLY}"
_MAX_MEANING_LENGTH = 64


def make_private_code(name: str, meaning: str | None = None) -> Code:
    """Return a code of the private scheme. Its value is `name`, as in the JSON response."""
    return Code(str(name), SCHEME, (meaning or name.replace("_", " ").capitalize())[:_MAX_MEANING_LENGTH])


def get_finding_code(name: str) -> Code:
    return _FINDINGS.get(name) or make_private_code(name)


def get_decision_code(name: str) -> Code:
    return _DECISIONS.get(name) or make_private_code(name)


def get_priority_code(priority: Priority) -> Code:
    return _PRIORITIES[priority]


def get_site_code(verdict: FlatVerdict) -> Code | None:
    """Return the lung zone of `verdict`; with a side alone, the lung or the pleura; otherwise None."""
    location = verdict.location
    if location and location.zone:
        return _ZONES[location.zone]
    if location and location.side:
        return _PLEURA if verdict.finding in PLEURAL_FINDINGS else _LUNG
    return None


def get_side_code(verdict: FlatVerdict) -> Code | None:
    side = verdict.location.side if verdict.location else None
    return _SIDES[side] if side else None


def list_numeric_values(verdict: FlatVerdict) -> list[tuple[Code, float]]:
    """Return the probability of `verdict`, or of each grade, and its uncertainty, rounded to `DECIMALS`."""
    grades: list[tuple[Code, float | None]] = [
        (make_private_code(f"p_{name}", f"Probability of {name}"), probability)
        for name, probability in (verdict.grades or {}).items()
    ]
    values = [*(grades or [(PROBABILITY, verdict.probability)]), (UNCERTAINTY, verdict.uncertainty)]
    return [(concept, round(value, DECIMALS)) for concept, value in values if value is not None]


_FINDINGS = {
    "cardiomegaly": Code("8186001", "SCT", "Cardiomegaly"),
    "edema": Code("19242006", "SCT", "Pulmonary edema"),
    "consolidation": Code("95436008", "SCT", "Lung consolidation"),
    "atelectasis": Code("46621007", "SCT", "Atelectasis"),
    "pleural_effusion": Code("60046008", "SCT", "Pleural effusion"),
    "pneumothorax": Code("36118008", "SCT", "Pneumothorax"),
    "mass": Code("4147007", "SCT", "Mass"),
    "nodule": Code("27925004", "SCT", "Nodule"),
    ECHO_FINDING: Code("60573004", "SCT", "Aortic stenosis"),
}
_DECISIONS: dict[str, Code] = {
    Decision.POSITIVE: Code("52101004", "SCT", "Present"),
    Decision.NEGATIVE: Code("272519000", "SCT", "Absent"),
    Decision.ABSTAIN: Code("373068000", "SCT", "Undetermined"),
}
_PRIORITIES = {
    Priority.URGENT: Code("103391001", "SCT", "Urgent"),
    Priority.HIGH: Code("394849002", "SCT", "High priority"),
    Priority.ROUTINE: Code("50811001", "SCT", "Routine"),
}
_SIDES = {
    Side.LEFT: Code("7771000", "SCT", "Left"),
    Side.RIGHT: Code("24028007", "SCT", "Right"),
    Side.BILATERAL: Code("51440002", "SCT", "Bilateral"),
}
_ZONES = {
    Zone.UPPER: Code("281392002", "SCT", "Upper zone of lung"),
    Zone.MIDDLE: Code("281393007", "SCT", "Middle zone of lung"),
    Zone.LOWER: Code("281394001", "SCT", "Lower zone of lung"),
}
_LUNG = Code("39607008", "SCT", "Lung")
_PLEURA = Code("3120008", "SCT", "Pleura")

# Concept names and units of the content.
ABSTENTION = make_private_code("abstention", "Abstained, needs a human reader")
CARDIOTHORACIC_RATIO = make_private_code("cardiothoracic_ratio")
EXCLUDED_IMAGE = make_private_code("left_out", "Image left out")
UNCERTAINTY = make_private_code("uncertainty")
TAU = make_private_code("tau", "Uncertainty limit (tau)")
COMMENT = Code("121106", "DCM", "Comment")
FINDING_SITE = Code("363698007", "SCT", "Finding Site")
IMAGING = Code("363679005", "SCT", "Imaging procedure")
IMPRESSION = Code("121073", "DCM", "Impression")
LATERALITY = Code("272741003", "SCT", "Laterality")
PRIORITY = Code("260870009", "SCT", "Priority")
PROBABILITY = Code("122157", "DCM", "Probability")
NO_UNITS = Code("1", "UCUM", "no units")
RATIO_UNIT = Code("{ratio}", "UCUM", "ratio")

# The structure of TID 1500, and DICOM's purposes of reference.
ALGORITHM_NAME = Code("111001", "DCM", "Algorithm Name")
ALGORITHM_PARAMETERS = Code("111002", "DCM", "Algorithm Parameters")
ALGORITHM_VERSION = Code("111003", "DCM", "Algorithm Version")
DEVICE = Code("121007", "DCM", "Device")
DEVICE_UID = Code("121012", "DCM", "Device Observer UID")
ENGLISH = Code("en-US", "RFC5646", "English (United States)")
IMAGING_MEASUREMENTS = Code("126010", "DCM", "Imaging Measurements")
LANGUAGE = Code("121049", "DCM", "Language of Content Item and Descendants")
MEASUREMENT_GROUP = Code("125007", "DCM", "Measurement Group")
MEASUREMENT_REPORT = Code("126000", "DCM", "Imaging Measurement Report")
MEASUREMENT_SOURCE = Code("121112", "DCM", "Source of Measurement")
OBSERVER_TYPE = Code("121005", "DCM", "Observer Type")
PROCEDURE_REPORTED = Code("121058", "DCM", "Procedure reported")
PROCESSING_ALGORITHM = Code("Newcode1", "99IHE", "Processing Algorithm")  # the literal value in IHE AI Results
QUALITATIVE_EVALUATIONS = Code("C0034375", "UMLS", "Qualitative Evaluations")
SOURCE_IMAGE = Code("121322", "DCM", "Source image for image processing operation")
TRACKING_IDENTIFIER = Code("112039", "DCM", "Tracking Identifier")
TRACKING_UID = Code("112040", "DCM", "Tracking Unique Identifier")
