"""A label table accepts the words of a sheet."""

import pytest

from demur.errors import DataError
from demur.labels.vocabulary import UNCERTAIN
from demur_training.chest.tables import read_chest_set
from demur_training.datasets.labels import MISSING, UNKNOWN
from demur_training.echo.tables import EchoTableOptions, read_echo_set


def write_table(directory, column, words):
    rows = [f"{index}.dcm,{index},{index},{word}" for index, word in enumerate(words)]
    path = directory / "labels.csv"
    path.write_text("\n".join([f"file,patient_id,study_id,{column}", *rows]))
    return path


def test_chest_table_accepts_the_words_of_a_sheet(tmp_path):
    expected = {"Present": 1, "neg": 0, "equivocal": UNCERTAIN, "yes?": UNCERTAIN, "n/a": MISSING}
    assert list(read_chest_set(write_table(tmp_path, "edema", expected)).labels["edema"]) == list(expected.values())


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (("normal", "early", "significant"), {"Severe AS": 2, "severe?": UNKNOWN, "not assessed": UNKNOWN}),
        (("0", "1"), {"1": 1, "0.0": 0, "-1": UNKNOWN}),
    ],
)
def test_uncertain_echo_label_has_no_grade(tmp_path, classes, expected):
    rows = read_echo_set(write_table(tmp_path, "label", expected), EchoTableOptions(classes)).rows
    assert list(rows["grade"]) == list(expected.values())


def test_age_with_an_ambiguous_unit_is_rejected(tmp_path):
    with pytest.raises(DataError, match=r"row 2, column 'age'.*ambiguous unit"):
        read_chest_set(write_table(tmp_path, "edema,age", ["1,20 J"]))


def test_a_side_labels_a_finding_but_a_column_of_sides_is_no_finding(tmp_path):
    labels = read_chest_set(write_table(tmp_path, "edema,tube_position", ["Left,Left", "No,Right"])).labels
    assert labels.to_dict("list") == {"edema": [1, 0]}
