"""A test bundle with predetermined verdicts."""

import shutil

from demur.bundles.loading import CARD_FILE, load_bundle
from demur.schemas.model_card import ChestCalibration, DecisionRule


def write_flagging_bundle(directory):
    """Write the shipped network to `directory` with constant rules.

    With tau=1, every finding is negative, a PA radiograph is normal, and an AP radiograph has a mass flag.
    """
    bundle = load_bundle("chest")
    network = bundle.card.network
    negative_rule = DecisionRule(weights=[0] * len(network.labels), bias=-5, negative_below=0.1, positive_from=0.6)
    flags = {
        "mass": negative_rule.replace_fields(bias=3, negative_below=0, views=["AP"]),
        "pneumothorax": negative_rule.replace_fields(negative_below=0),
    }
    findings = dict.fromkeys(network.findings, negative_rule)
    calibration = ChestCalibration(calibrated_on="nothing", findings=findings, flags=flags, triage=negative_rule)
    shutil.copytree(bundle.directory, directory, dirs_exist_ok=True)
    (directory / CARD_FILE).write_text(bundle.card.replace_fields(calibration=calibration).model_dump_json())
    return directory
