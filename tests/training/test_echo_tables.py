import pytest

from demur.errors import DataError
from demur_training.echo.tables import EchoTableOptions, read_echo_set
from tests.training.test_stills import HEADER


def read_rows(directory, *rows, **columns):
    (directory / "labels.csv").write_text("\n".join(["file,patient_id,study_id,view,label,split", *rows]), "utf-8")
    return read_echo_set(directory, EchoTableOptions(**columns)).rows


def test_decimal_patient_id_matches_the_integer_id(tmp_path):
    with pytest.raises(DataError, match="The split leaks"):
        read_rows(tmp_path, "a,12,1,PLAX,none,train", "b,12.0,2,PLAX,none,test")


def test_missing_view_is_unknown_rather_than_non_parasternal(tmp_path):
    views = ["PLAX zoom", "psax-av", "", "Unknown", "N/A", "A4C"]
    rows = read_rows(tmp_path, *(f"{row},1,1,{view},none,train" for row, view in enumerate(views)))
    assert rows["parasternal"].tolist() == [1, 1, -1, -1, -1, 0]


def test_non_parasternal_view_names_are_reported(tmp_path, capsys):
    read_rows(tmp_path, *(f"{row},1,1,{view},none,train" for row, view in enumerate(["A4C", "a4c", "PLAX", "PLXA"])))
    assert "not graded: 2 a4c, 1 plxa." in capsys.readouterr().err


def test_class_names_match_across_case_unicode_form_and_synonyms(tmp_path):
    rows = read_rows(tmp_path, "a,1,1,,None,train", "b,2,1,,SE\u0301VE\u0300RE,train", classes=("normal", "sévère"))
    assert rows["grade"].tolist() == [0, 1]


def test_tmed_undiagnosed_stills_are_view_examples_unless_their_patient_is_held_out(tmp_path):
    rows = [
        "1s1_0.png,test,train,PLAX,mildtomod_AS,a",
        "2s1_0.png,train,test,A2C,moderate_AS,a",
        "2s2_0.png,train,not_used,PLAX,Not_Provided,b",
        "3s1_0.png,train,not_used,A4CorA2CorOther,Not_Provided,b",
        "4s1_0.png,val,not_used,PSAX,Not_Provided,b",
    ]
    (tmp_path / "fold.csv").write_text("\n".join([HEADER, *rows]))
    actual = read_echo_set(tmp_path).rows[["patient", "split", "grade", "parasternal"]]
    assert actual.to_numpy().tolist() == [["1", "train", 1, 1], ["2", "test", 2, 0], ["3", "train", -1, 0]]
    (tmp_path / "fold.csv").write_text("\n".join([HEADER, "still.png,train,train,PLAX,no_AS,a"]))
    with pytest.raises(DataError, match="row 2, column 'query_key'"):
        read_echo_set(tmp_path)
    (tmp_path / "fold.csv").write_text("\n".join([HEADER, "1s1_0.png,trian,train,PLAX,no_AS,a"]))
    with pytest.raises(DataError, match="row 2, column 'view_classifier_split'"):
        read_echo_set(tmp_path)


@pytest.mark.parametrize("classes", [("one",), ("a", "A"), ("normal", "Abstain"), ("normal", "?")])
def test_class_names_must_be_distinct_and_not_abstain(classes):
    with pytest.raises(DataError, match="at least two classes"):
        EchoTableOptions(classes)
