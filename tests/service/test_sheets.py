"""A sheet variant gives the labels of the clean sheet, or an error with the row, the column and the cause."""

import csv
import datetime
import io
import time
import tracemalloc

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from demur.errors import DataError, RequestError
from demur.labels.matching import normalise_accession
from demur.labels.spreadsheet import read_sheet
from demur.labels.vocabulary import UNCERTAIN, BlankPolicy, parse_label
from tests.samples import make_workbook

FINDINGS = {"edema": (), "pleural_effusion": (), "triage": (), "aortic_stenosis": ("normal", "early", "significant")}
CLEAN = "accession,edema,pleural_effusion\n0017,1,0\nA18,-1,1\n"
EXPECTED = {"17": {"edema": 1, "pleural_effusion": 0}, "A18": {"edema": -1, "pleural_effusion": 1}}
HEADER = ["Accession No.", "Oedema (Y/N)", "Effusion"]


def read_labels(data, blank=None):
    sheet = read_sheet(data.encode() if isinstance(data, str) else data, FINDINGS, blank)
    return {normalise_accession(study.accession): study.labels for study in sheet.studies}


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        "\ufeffsep=;\r\n" + CLEAN.replace(",", ";").replace(";1;0", ";1,0;0,0").replace("\n", "\r\n"),
        'The "pilot", by accession\n\n' + CLEAN + ",,\n" + CLEAN + "Total,0,1\n",
        CLEAN.replace("0017", '="0017"').replace("A18", "'a18 ").replace("-1", "\u22121"),
        CLEAN.replace("0017", "17.0").replace(",", "\t"),
        make_workbook([["Read me"]], [["Chest audit"], [], HEADER, [17, "Yes", False], [], ["A18", "?", 1, "a note"]]),
        make_workbook([HEADER, [17, "Yes (left)", "No"]], [HEADER[::-1], ["Bilateral", "Left?", "A18"]], [HEADER]),
        "Acc Nr;Oedema (J/N);Effusion\r\n17;WAHR;FALSCH\r\nA18;fraglich;Ja\r\n".encode("utf-16"),
        "Accession;Oedema;Effusion\r\n17;Oui;Non\r\nA18;douteux;Bilatéral\r\n".encode("cp1252"),
        make_workbook([[None, *HEADER], [None, "0017", "present", "no"], [None, "A18", "equivocal", "POS"]]),
    ],
    ids=lambda value: "xlsx" if isinstance(value, bytes) else None,
)
def test_sheet_variants_give_the_same_labels(data):
    assert read_labels(data) == EXPECTED


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CLEAN.replace(",-1,", ",-,"), "row 3, column 'edema': '-' is not"),
        ("Title\n" + CLEAN.replace(",-1,", ",,"), "row 4, column 'edema'.*--blank"),
        (CLEAN + "0017,0,0\n", "row 4, column 'edema': '0' contradicts row 2"),
        (CLEAN.replace("A18", ""), "row 3, column 'accession'.*names no study"),
        (CLEAN.replace("0017", "1.23457E+11"), "row 2, column 'accession'.*rounded number"),
        (CLEAN.replace("0017", "#REF!"), "row 2, column 'accession'.*formula's error"),
        (CLEAN.replace("edema", "effusion"), "'effusion' and 'pleural_effusion' both mean"),
        (CLEAN.replace("\n0017,1,0", ',note\n0017,1,0,"left'), "row 2: a quotation mark is never closed"),
        ("accession,oedem\n1,1\n", "no column for any of: edema.*It has: oedem"),
        ("patient,edema\n1,1\n", "no header row .* Accession Number"),
        ("Study UID,AS\n1.2,2\n", "row 2, column 'as': '2' is not one of normal, early, significant"),
        (b"accession,edema\n\x81\x8d,1\n", "not text in UTF-8"),
        (make_workbook([HEADER, [12345678901234567, 1, 1]]), "row 2.*rounded number"),
        (make_workbook([HEADER, [datetime.datetime(2024, 3, 1), 1, 1]]), "row 2.*or a date"),
        (make_workbook([HEADER, [1, "#N/A", 1]]), "row 2, column 'oedema_y_n': '#N/A'"),
        (make_workbook([HEADER, [1, 1, 1]], [HEADER, [2, "x", 1]]), "row 2 of worksheet 'Sheet2', column 'oedema"),
        (make_workbook([HEADER, [1, 1, 1]], [HEADER, [1, 0, 1]]), "'Sheet2'.*contradicts row 2 of worksheet 'Sheet1'"),
        (make_workbook([HEADER, [1, 1, 1]], [HEADER[:2], [2, 1]]), "only one of .* has a column for pleural_effusion"),
        (make_workbook([HEADER], [HEADER]), "no rows under its header"),
        ("Accession,Reader,Edema\n1,AB,1\n1,ab,0\n", "row 3.*contradicts row 2, of the same study and reader"),
        ("Accession,Normal\n1,negative\n", "row 2, column 'normal': 'negative' is ambiguous"),
        ("Accession,Normal\n1,left\n", "row 2, column 'normal': 'left' is ambiguous"),
        ("Accession,Normal,Abnormal\n1,yes,yes\n", "row 2, column 'normal'.*contradicts the column 'abnormal'"),
        (make_workbook([HEADER, [1, 1, 1]], cells=[("XFD9999", "x")]), "row 9999 and column XFD"),
        (make_workbook([HEADER, [1, 1, 1]])[:900], "workbook cannot be read"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_invalid_sheet_is_rejected_with_row_column_and_cause(data, message):
    with pytest.raises(DataError, match=message):
        read_labels(data)


@pytest.mark.parametrize("formatted", ["1,234,567", "1.234.567", "1\u202f234\u202f567", "\uff10\uff11234567"])
def test_an_accession_number_is_the_same_in_any_number_format(formatted):
    assert list(read_labels(f"accession;edema\n{formatted};1\n1.23.4567;0\n")) == ["1234567", "1.23.4567"]


def test_merged_cell_applies_to_all_its_rows():
    data = make_workbook([HEADER, [1, "Yes", "No"], [2, None, "No"]], merged=["B2:B3"])
    assert read_labels(data, BlankPolicy.NEGATIVE)["2"] == {"edema": 1, "pleural_effusion": 0}


@pytest.mark.parametrize(
    ("blank", "expected"), [("negative", {"edema": 0}), ("uncertain", {"edema": -1}), ("ignore", {})]
)
def test_blank_policy_applies_to_binary_findings_only(blank, expected):
    text = "Accession,Edema,Abnormal,AS grade\n1,,normal,\n2,n/a,abnormal,Moderate\n"
    assert read_labels(text, BlankPolicy(blank)) == {
        "1": {**expected, "triage": 0},
        "2": {"triage": 1, "aortic_stenosis": "significant"},
    }


@given(st.lists(st.tuples(st.text(max_size=8), st.booleans()), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_no_note_changes_a_label(rows, delimiter):
    writer = csv.writer(stream := io.StringIO(), delimiter=delimiter)
    writer.writerows([["Accession", "Note", "Edema"], *([index, *row] for index, row in enumerate(rows))])
    assert read_labels(stream.getvalue()) == {str(index): {"edema": label} for index, (_, label) in enumerate(rows)}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("note", ["é", "Müller", "Größe 3 cm²", "épanchement à gauche", "£5 ± 2°", "Ñ", "µ"])
def test_text_is_decoded_in_every_encoding_that_excel_saves(encoding, note):
    (study,) = read_sheet(f"Accession;Edema;Note\r\n1;yes;{note}\r\n".encode(encoding), FINDINGS).studies
    assert (study.labels, study.cells["note"]) == ({"edema": 1}, note)


@pytest.mark.parametrize("note", ["✓", "✔✔✔", "胸水", "Łódź", "выпот"])
def test_utf_8_outside_windows_1252_is_decoded(note):
    (study,) = read_sheet(f"Accession,Edema,Note\n1,✓,{note}\n".encode(), FINDINGS).studies
    assert (study.labels, study.cells["note"]) == ({"edema": 1}, note)


@pytest.mark.parametrize("text", ["severe?", "?severe", "Severe (?)", "normal ??", "-1", "-1.0"])
def test_queried_grade_is_uncertain(text):
    assert read_labels(f"accession;AS\n1;{text}\n") == {"1": {"aortic_stenosis": UNCERTAIN}}


@pytest.mark.parametrize("text", [">mild", "<severe", "severe*", "~normal", "mild+", "(severe)", "-severe", "other?"])
def test_qualified_grade_is_rejected(text):
    with pytest.raises(DataError, match="row 2, column 'as'"):
        read_labels(f"accession;AS\n1;{text}\n")


def test_numeric_classes_keep_their_sign():
    assert [parse_label(text, ("0", "1", "2")) for text in ("1", "1.0", "-1", "1?")] == ["1", "1", UNCERTAIN, UNCERTAIN]
    assert [parse_label(text, ("-1", "1", "1+")) for text in ("-1", "1", "1+")] == ["-1", "1", "1+"]
    with pytest.raises(ValueError, match="is not one of"):
        parse_label("-2", ("0", "1", "2"))


@pytest.mark.parametrize(
    "extra_headings", ["," * 60_000, "".join(f",c{index}" for index in range(16_000))], ids=["empty", "named"]
)
def test_memory_does_not_grow_with_columns_times_rows(extra_headings):
    text = f"accession,edema{extra_headings}\n" + "".join(f"{index},1\n" for index in range(1000))
    tracemalloc.start()
    study_count = len(read_labels(text))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert study_count == 1000
    assert peak_bytes < 30_000_000  # a dense grid takes 128 MB or more


def test_too_many_named_columns_are_rejected_quickly():
    start = time.process_time()
    with pytest.raises(DataError, match="60,002 columns; the limit is 16,384"):
        read_labels("accession,edema" + "".join(f",c{index}" for index in range(60_000)) + "\n1,1\n")
    assert time.process_time() - start < 2


def test_rows_past_the_limit_are_not_parsed():
    data = b'accession,edema\n1,1\n2,1\n3,1\n4,"invalid'
    with pytest.raises(RequestError, match="limit of 2 rows"):
        read_sheet(data, FINDINGS, max_rows=2)


@given(st.text(st.characters(categories=["L", "N", "S", "Pd"]), min_size=1, max_size=30), st.booleans())
def test_valid_utf_8_is_never_decoded_as_another_encoding(note, has_title):
    title = f"{note}\n" if has_title else ""
    (study,) = read_sheet(f"{title}Accession,Edema,Note\n1,1,{note}\n".encode(), FINDINGS).studies
    assert study.cells["note"] == note


@pytest.mark.parametrize(
    ("expected", "texts"),
    [
        (1, ["Yes (left)", "yes - R", "Right", "BILATERAL", "L>R", "small left-sided", "1 (both sides)", "VRAI", "Sí"]),
        (0, ["Nein", "FAUX", "Non", "None", "-ve", "Não"]),
        (UNCERTAIN, ["? left", "Yes (right)?", "possible, left"]),
    ],
)
def test_sides_sizes_and_other_languages_are_labels(expected, texts):
    assert {text: parse_label(text) for text in texts} == dict.fromkeys(texts, expected)


@pytest.mark.parametrize(
    "text", ["No (left)", "left resolved", "yes (old)", "yes/no", "left -", "-1 left", "R/O", "not left", "and", "O"]
)
def test_a_qualifier_that_may_negate_the_finding_is_rejected(text):
    with pytest.raises(ValueError, match="is not 1, 0 or -1"):
        parse_label(text)


@pytest.mark.parametrize(
    "text",
    [
        "Accession,Abnormal\n1,no\n2,yes\n3,?\n",
        "Accession,Normal (Y/N)\n1,Y\n2,N\n3,?\n",
        "Accession,Normal?\n1,normal\n2,Abnormal\n3,unsure\n",
        "Accession,No Finding\n1,1.0\n2,0\n3,-1\n",
        "Accession,Normal,Abnormal\n1,✓,\n2,no,✓\n3,,?\n",
    ],
)
def test_normal_and_abnormal_columns_are_triage_even_if_the_network_has_an_abnormal_output(text):
    studies = read_sheet(text.encode(), {"abnormal": (), "triage": ()}).studies
    assert [study.labels for study in studies] == [{"triage": 0}, {"triage": 1}, {"triage": UNCERTAIN}]


def test_rows_of_different_readers_are_votes():
    rows = ["1,A,yes,yes,mild", "2,A,no,n/a,severe", "1,B,no,?,none", "2,B,yes,no,moderate", "1,C,yes,no,mild"]
    text = "\n".join(["Accession,Read by,Edema,Effusion,AS", *rows, rows[2]])  # a repeated row is no second vote
    assert read_labels(text) == {
        "1": {"edema": 1, "pleural_effusion": UNCERTAIN, "aortic_stenosis": "early"},
        "2": {"edema": UNCERTAIN, "pleural_effusion": 0, "aortic_stenosis": "significant"},
    }


@given(st.lists(st.sampled_from([0, 1]), min_size=1, max_size=7))
def test_the_majority_decides_and_a_tie_is_uncertain(votes):
    text = "Accession,Reader,Edema\n" + "".join(f"1,R{index},{vote}\n" for index, vote in enumerate(votes))
    margin = votes.count(1) - votes.count(0)
    assert read_labels(text) == {"1": {"edema": int(margin > 0) if margin else UNCERTAIN}}


@pytest.mark.parametrize(
    "text", ["12-Mar", "Mar-12", "12. Mrz", "12-févr", "1-Dec-24", "3/12/2024", "12.03.2024", "2024-03-12 08:30:00"]
)
def test_an_accession_number_converted_to_a_date_is_rejected_with_its_row(text):
    with pytest.raises(DataError, match=r"row 3, column 'accession'.*or a date"):
        read_labels(f"accession;edema\nA1;1\n{text};0\n")


@pytest.mark.parametrize("text", ["MAR-12345", "12MAR", "24-03-1187", "12-CT", "2024-0312"])
def test_an_accession_number_that_resembles_a_date_is_accepted(text):
    assert list(read_labels(f"accession;edema\n{text};0\n")) == [text]


def test_hidden_rows_are_read_and_counted_and_unread_worksheets_are_named():
    months = [[HEADER, [number, 1, 0], [], [number + 1, 0, 1]] for number in (1, 3, 5)]
    workbook = openpyxl.load_workbook(io.BytesIO(make_workbook([["Instructions"]], *months)))
    workbook["Sheet3"].row_dimensions.group(3, 4, hidden=True)  # row 3 is empty
    workbook["Sheet4"].sheet_state = "hidden"
    workbook.save(stream := io.BytesIO())
    sheet = read_sheet(stream.getvalue(), FINDINGS)
    assert [study.accession for study in sheet.studies] == ["1", "2", "3", "4"]
    assert sheet.studies[-1].row_name == "4 of worksheet 'Sheet3'"
    assert (sheet.hidden_row_count, sheet.ignored_worksheets) == (1, ["Sheet1", "Sheet4"])
