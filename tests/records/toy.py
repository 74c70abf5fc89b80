"""A chest model that reads its two logits from the image's top corners, so that a test can choose each verdict."""

import numpy as np
import onnx
from onnx import numpy_helper

from demur.bundles.loading import MODEL_FILE
from demur.schemas.model_card import (
    AuxiliaryNetwork,
    ChestCalibration,
    ChestCard,
    ChestNetworkSpec,
    DecisionRule,
    Provenance,
    get_auxiliary_file,
)
from demur.schemas.preprocessing import RadiographPreprocessing
from demur.schemas.screening import LinearHead, ScreeningHeads
from demur.tasks.chest.anatomy import ANATOMY, INPUT_SIZE, OUTPUT_SHAPES
from demur_training.bundles.fingerprints import FINGERPRINTS_FILE, DatasetFingerprints
from demur_training.bundles.writer import write_bundle
from tests.samples import make_dicom

FINDINGS = ["edema", "pleural_effusion"]
MISSED = 0.05  # the false-negative rate target in its card
# Logits. The decision is negative below -2.2, and positive from 2.2.
NEGATIVE = -5
ABSTAIN = 0
POSITIVE = 5
_GREYS_PER_UNIT = 16


def build_blank_anatomy():
    """Return an anatomy network that finds no lung and nothing hidden, as ONNX bytes. Toy images show no chest."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 13]>
        blank (float[N, 1, {INPUT_SIZE}, {INPUT_SIZE}] pixels) => (
            float[N, {str(OUTPUT_SHAPES["masks"])[1:-1]}] masks, float[N, {OUTPUT_SHAPES["hidden"][0]}] hidden
        ) {{
            mean = GlobalAveragePool (pixels)
            masks = Sub (mean, masks_offset)
            flat = Flatten (mean)
            hidden = Sub (flat, hidden_offset)
        }}""")
    for name, shape in OUTPUT_SHAPES.items():
        model.graph.initializer.append(numpy_helper.from_array(np.full(shape, 1000, np.float32), f"{name}_offset"))
    return model.SerializeToString()


def write_toy(directory, name="toy", rule_in_only=None):
    """Write the bundle to `directory`. Under another `name`, it counts as another network.

    The finding `rule_in_only` is flagged or not excluded.
    """
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 13]>
        toy (float[N, 1, 8, 8] pixels) => (float[N, 2] logits, float[N, 2] features) {
            flat = Flatten (pixels)
            features = MatMul (flat, corners)
            logits = Sub (features, middle)
        }""")
    corners = np.eye(64, dtype=np.float32)[:, [0, 7]] / _GREYS_PER_UNIT
    middle = np.full(2, 128 / _GREYS_PER_UNIT, np.float32)
    model.graph.initializer.extend(map(numpy_helper.from_array, (corners, middle), ("corners", "middle"), strict=True))
    network = ChestNetworkSpec(
        labels=FINDINGS,
        findings=[finding for finding in FINDINGS if finding != rule_in_only],
        outputs={"logits": (2,), "features": (2,)},
        preparation=RadiographPreprocessing(method="squeeze", size=8),
        screening=ScreeningHeads(guard=LinearHead(weights=[0, 0], bias=1)),
    )
    rules = {
        finding: DecisionRule(weights=weights, bias=0, negative_below=0.1, positive_from=0.9, missed=MISSED)
        for finding, weights in zip(FINDINGS, np.eye(2).tolist(), strict=True)
    }
    flags = (
        {rule_in_only: rules.pop(rule_in_only).replace_fields(negative_below=0, missed=None)} if rule_in_only else {}
    )
    calibration = ChestCalibration(calibrated_on="nothing", findings=rules, flags=flags)
    provenance = Provenance(trained_on="nothing")
    anatomy = AuxiliaryNetwork(
        preparation=RadiographPreprocessing(size=INPUT_SIZE), outputs=OUTPUT_SHAPES, provenance=provenance
    )
    card = ChestCard(
        name=name, provenance=provenance, network=network, calibration=calibration, auxiliary={ANATOMY: anatomy}
    )
    model.graph.name = name
    write_bundle(
        directory,
        card,
        {
            MODEL_FILE: model.SerializeToString(),
            get_auxiliary_file(ANATOMY): build_blank_anatomy(),
            FINGERPRINTS_FILE: DatasetFingerprints().dump(),
        },
        {},
        overwrite=False,
    )
    return directory


def make_toy_radiograph(number, edema=NEGATIVE, effusion=NEGATIVE, **tags):
    """Return a DICOM file with those logits. `number` is encoded in the bottom rows, so that pixels are unique."""
    cells = np.zeros((8, 8), np.uint8)
    cells[:2, :2], cells[:2, -2:] = (round(128 + _GREYS_PER_UNIT * logit) for logit in (edema, effusion))
    cells[3:5] = 255
    cells[6:] = 255 * np.unpackbits(np.array([number], ">u2").view(np.uint8)).reshape(2, 8)
    default_tags = {
        "AccessionNumber": f"A{number}",
        "StudyInstanceUID": f"1.2.3.{number}",
        "SOPInstanceUID": f"1.2.4.{number}",
        "PatientID": f"P{number}",
        "PatientAge": "047Y",
        "PatientSex": "F",
        "ViewPosition": "PA",
    }
    return make_dicom(np.kron(cells, np.ones((28, 28), np.uint8)), **default_tags | tags)


def post_files(client, *files, **query):
    response = client.post("/predict", files=[("file", file) for file in files], params=query)
    assert response.status_code == 200, response.text
    return response.json()["results"]


def list_records(client, **query):
    """Return the records of all pages of GET /records."""
    page = client.get("/records", params={"limit": 1000} | query).raise_for_status().json()
    return page["records"] + (list_records(client, **query | {"after": page["next"]}) if page["next"] else [])
