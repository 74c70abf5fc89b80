"""Migrates an older model card, from a bundle or checkpoint, to the current format. No numeric value changes."""

from typing import Any

from demur.schemas.preprocessing import RadiographMethod

CardJson = dict[str, Any]


def migrate_card(card: CardJson) -> CardJson:
    """Return `card` in the current format. Format 3 only adds optional fields to format 2."""
    if card["format_version"] == 1:
        return _migrate_format_1_card(card)
    return card | {"format_version": 3} if card["format_version"] == 2 else card


def _migrate_format_1_card(card: CardJson) -> CardJson:
    network, calibration = {"chest_xray": _migrate_chest, "echo_study": _migrate_echo}[card["task"]](card)
    network["outputs"]["features"] = [len(card["guard"]["weights"])]
    return {
        "name": card["name"],
        "task": card["task"],
        "network": {"labels": card["labels"], "architecture": card["network"], **network},
        "calibration": {
            **_select_keys(card, "calibrated_on", "figures", "expected_abstention"),
            "parity": [{**record, "holds": _has_passed_parity(record)} for record in card.get("parity", [])],
            **calibration,
        },
        "provenance": _select_keys(card, "trained_on", "credits", "recipe", "files"),
    }


def _migrate_chest(card: CardJson) -> tuple[CardJson, CardJson]:
    """Return the chest-specific fields of `network` and `calibration`."""
    label_count = len(card["labels"])
    evidence_count = card["network"]["evidence_findings"]
    network = {
        "preparation": {"method": RadiographMethod.DEMUR_1, "size": card["size"]},
        "outputs": {
            "logits": [label_count],
            "maps": [label_count],
            **({"evidence": [evidence_count, 2]} if evidence_count else {}),
        },
        "findings": list(card["findings"]),
        "screening": {"guard": card["guard"]},
    }
    shared = _select_keys(card, "age_years", "calibrated_on")
    findings = {name: finding | shared for name, finding in card["findings"].items()}
    return network, {"findings": findings, **_select_keys(card, "goal")}


def _migrate_echo(card: CardJson) -> tuple[CardJson, CardJson]:
    """Return the echo-specific fields of `network` and `calibration`."""
    network = {
        "preparation": card["clip"],
        "outputs": {"logits": [card["network"]["outputs"]]},
        **_select_keys(card, "guard", "simulated", "knows_views"),
    }
    calibrator = {"kind": "multinomial", **_select_keys(card["calibration"], "weights", "bias")}
    return network, {
        "calibrator": calibrator,
        **_select_keys(card["calibration"], "clip_range", "min_confidence", "error"),
    }


def _has_passed_parity(record: CardJson) -> bool:
    """Apply the acceptance criteria of release 0.1.0, which wrote the record."""
    return bool(
        record["decisions"] >= 200
        and record["unchanged"] >= 0.995
        and record["reversed"] == 0
        and abs(record["auc_change"]) <= 0.002
    )


def _select_keys(mapping: CardJson, *names: str) -> CardJson:
    return {name: mapping[name] for name in names if name in mapping}
