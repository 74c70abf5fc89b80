import gzip

import pandas as pd
import pytest

from demur.errors import DataError
from demur.labels.vocabulary import BlankPolicy
from demur_training.chest.images import validate_dataset
from demur_training.chest.tables import read_chest_set
from demur_training.datasets.splits import assign_holdout_split
from demur_training.echo.tables import read_echo_set
from tests.samples import encode_image, load_chest_pixels

CLEAN = "file,patient_id,age,Edema,Pleural Effusion\nim/a.png,007,61.5,1,0\nim/b.png,8,40,-1,1\n"


def write_table(directory, text, name="labels.csv"):
    (directory / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return directory


def list_files(data, directory):
    return [file.removeprefix(f"{directory}/") for file in data.rows["file"]]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace("61.5;1;0", "61,5;1,0;0,0"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("file,patient_id", "FILE,Patient ID").replace("Pleural Effusion", "pleural_effusion "),
        "Chest labels, 2024\n\n" + CLEAN.replace("\nim/b", "\n,,,,\n\nim/b") + ",,,,\n",
        CLEAN.replace("im/", "im\\"),
        CLEAN.replace(",1,0", ",TRUE,no"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("Effusion\n", "Effusion,notes\n").replace(",0\n", ',0,"left, small"\n'),
    ],
)
def test_a_table_as_people_save_it_gives_the_same_data_set(tmp_path, text):
    data = read_chest_set(write_table(tmp_path, text))
    assert list_files(data, tmp_path) == ["im/a.png", "im/b.png"]
    assert (list(data.rows["patient"]), list(data.rows["age"])) == (["007", "8"], [61.5, 40])
    assert data.labels.to_dict("list") == {"edema": [1, -1], "pleural_effusion": [0, 1]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace(",-1,", ",maybe,"), "row 3, column 'edema': 'maybe' is not 1, 0 or -1"),
        ("A title\n" + CLEAN.replace(",-1,", ",,"), "row 4, column 'edema'.*--blank"),
        (CLEAN.replace(",8,", ",,"), "row 3, column 'patient_id'.*empty"),
        (CLEAN.replace("b.png", "a.png"), "row 3, column 'file'.*twice"),
        (CLEAN.replace("patient_id", "who"), "no column 'patient_id'"),
        (CLEAN.replace("Edema", "pleural effusion"), "appears twice"),
        (CLEAN + "im/c.png,9,50,1,0,1\n", "does not match its header"),
        ("file,patient_id,split,edema\na,1,train,0\nb,1,Test,1\n", "leaks: one patient stands in train .* and test"),
    ],
)
def test_a_faulty_table_is_refused_with_its_row_and_cause(tmp_path, text, message):
    with pytest.raises(DataError, match=message):
        read_chest_set(write_table(tmp_path, text))


@pytest.mark.parametrize(("blank", "value"), [(None, 0), (BlankPolicy.UNCERTAIN, -1), (BlankPolicy.IGNORE, -2)])
def test_chexpert(tmp_path, blank, value):
    text = """Path,Sex,Age,Frontal/Lateral,AP/PA,No Finding,Edema,Support Devices
CheXpert-v1.0-small/train/patient00001/study1/view1_frontal.jpg,Female,68,Frontal,AP,1.0,,1.0
CheXpert-v1.0-small/train/patient00002/study1/view2_lateral.jpg,Male,50,Lateral,,,1.0,0.0
CheXpert-v1.0-small/train/patient00002/study1/view1_frontal.jpg,Male,50,Frontal,PA,,-1.0,0.0
"""
    data = read_chest_set(write_table(write_table(tmp_path, text, "train.csv"), text, "valid.csv"), blank)
    assert list_files(data, tmp_path) == [f"train/patient0000{n}/study1/view1_frontal.jpg" for n in (1, 2)]
    assert data.rows[["patient", "sex", "view"]].values.tolist() == [
        ["patient00001", "F", "AP"],
        ["patient00002", "M", "PA"],
    ]
    assert data.labels.to_dict("list") == {"edema": [value, -1], "support_devices": [1, 0]}


def test_chexpert_in_stanfords_batch_folders_and_its_test_table(tmp_path):
    batches = [
        tmp_path / f"CheXpert-v1.0 batch {name}" for name in ("1 (validate & csv)", "2 (train 1)", "3 (train 2)")
    ]
    patients = [batches[0] / "valid/patient64541", batches[1] / "patient00001", batches[2] / "patient21514"]
    for patient in patients:
        patient.mkdir(parents=True)
    row = "CheXpert-v1.0/{}/study1/view1_frontal.jpg,1.0\n".format
    write_table(batches[0], "Path,Edema\n" + row("train/patient00001") + row("train/patient21514"), "train.csv")
    write_table(batches[0], "Path,Edema\n" + row("valid/patient64541"), "valid.csv")
    files = [*read_chest_set(batches[0] / "valid.csv").rows["file"], *read_chest_set(tmp_path).rows["file"]]
    assert files == [f"{patient}/study1/view1_frontal.jpg" for patient in patients]
    text = "Path,Edema\ntest/patient64741/study1/view1_frontal.jpg,0\ntest/patient64741/study1/view2_lateral.jpg,0\n"
    tested = read_chest_set(write_table(tmp_path, text, "test_labels.csv") / "test_labels.csv")
    assert list_files(tested, tmp_path) == ["test/patient64741/study1/view1_frontal.jpg"]


@pytest.mark.parametrize("ends", [[".csv.gz"], [".csv"], [".csv", ".csv.gz"]])
def test_mimic_plain_or_zipped_and_its_radiologists_table(tmp_path, ends):
    images = "a,52,1102,validate\nb,51,1001,train\nc,51,1001,train\nd,51,1001,train\ne,53,1001,train\n"
    tables = {
        "chexpert": "subject_id,study_id,Atelectasis,Edema\n1001,51,1.0,\n1102,52,,-1.0\n",
        "split": "dicom_id,study_id,subject_id,split\n" + images,
        "metadata": "dicom_id,ViewPosition\na,PA\nb,AP\nc,LATERAL\nd,PA\ne,PA\n",
    }
    for name, text in tables.items():
        for end in ends:
            write_table(tmp_path, text, f"mimic-cxr-2.0.0-{name}{end}")
    name = "mimic-cxr-2.1.0-test-set-labeled.csv"
    tested = read_chest_set(write_table(tmp_path, "study_id,Airspace Opacity\n52,1.0\n", name) / name)
    assert list_files(tested, tmp_path) == ["files/p11/p1102/s52/a.jpg"]
    assert tested.labels.to_dict("list") == {"lung_opacity": [1]}
    data = read_chest_set(tmp_path)
    assert list_files(data, tmp_path) == [
        "files/p11/p1102/s52/a.jpg",
        "files/p10/p1001/s51/b.jpg",
        "files/p10/p1001/s51/d.jpg",
    ]
    assert list(data.rows["split"]) == ["val", "train", "train"]
    assert data.labels.to_dict("list") == {"atelectasis": [0, 1, 1], "edema": [-1, 0, 0]}


def test_nih(tmp_path):
    (tmp_path / "images_002/images").mkdir(parents=True)
    (tmp_path / "images_002/images/1.png").touch()
    text = """Image Index,Finding Labels,Patient ID,Patient Age,View Position
1.png,Effusion|Pleural_Thickening,1,58,PA
2.png,No Finding,2,3,AP
"""
    data = read_chest_set(write_table(tmp_path, text, "Data_Entry_2017_v2020.csv"))
    assert list_files(data, tmp_path) == ["images_002/images/1.png", "images/2.png"]
    assert data.labels.to_dict("list") == {"pleural_effusion": [1, 0], "pleural_thickening": [1, 0]}
    assert list(data.rows["split"]) == ["train", "train"]
    assert list(read_chest_set(write_table(tmp_path, "2.png\r\n", "test_list.txt")).rows["split"]) == ["train", "test"]


def test_rsnas_classes_add_two_labels_and_its_middle_class_is_no_negative_for_opacity(tmp_path):
    classes = "file,rsna_class\nc,Lung Opacity\na,Normal\nb,No Lung Opacity / Not Normal\n"
    write_table(tmp_path, classes, "rsna-classes.csv")
    data = read_chest_set(write_table(tmp_path, "file,patient_id,edema\na,1,0\nb,2,0\nc,3,1\nd,4,0\n"))
    assert data.labels[["lung_opacity", "abnormal"]].values.tolist() == [[0, 0], [-2, 1], [1, 1], [-2, -2]]


def test_validation_takes_whole_patients_whatever_the_order_of_the_rows():
    rows = pd.DataFrame({"patient": [str(number % 50) for number in range(200)], "split": "train"})
    held = assign_holdout_split(rows, 0.2)
    assert held.groupby("patient")["split"].nunique().max() == 1
    assert (held["split"] == "val").sum() == 40
    pd.testing.assert_frame_equal(assign_holdout_split(rows[::-1], 0.2)[::-1], held)


def test_every_unusable_image_is_listed_at_once(tmp_path):
    (tmp_path / "good.png").write_bytes(encode_image(load_chest_pixels()))
    (tmp_path / "cut.png").write_bytes(encode_image(load_chest_pixels())[:999])
    data = read_chest_set(write_table(tmp_path, "file,patient_id,edema\ngone.png,1,0\ngood.png,2,1\ncut.png,3,0\n"))
    with pytest.raises(DataError, match=r"(?s)2 of 3.*gone.png: No such file.*cut.png: The image is incomplete"):
        validate_dataset(data)


def test_one_image_under_two_patients_in_two_splits_is_a_leak(tmp_path):
    for name in "ab":
        (tmp_path / name).write_bytes(encode_image(load_chest_pixels()))
    with pytest.raises(DataError, match="leaks: one image"):
        validate_dataset(read_chest_set(write_table(tmp_path, "file,patient_id,split,edema\na,1,train,0\nb,2,val,0\n")))


def test_an_echo_table_takes_clinical_grades_and_keeps_patients_studies_apart(tmp_path):
    text = "file,study_id,patient_id,view,label\na,1,p,plax,Mild\nb,1,q,A4C,severe\nc,1,q,,Moderate\n"
    rows = read_echo_set(write_table(tmp_path, text)).rows
    assert rows[["grade", "parasternal"]].values.tolist() == [[1, 1], [2, 0], [2, -1]]
    assert rows["study"].nunique() == 2
    with pytest.raises(DataError, match=r"row 4, column 'label'.*differs from the rest of its study"):
        read_echo_set(write_table(tmp_path, text.replace("Moderate", "normal")))


def test_ages_and_views_are_read_as_the_service_reads_tags_and_small_pictures_are_counted(tmp_path, capsys):
    for name, side in (("a", 223), ("b", 224), ("c", 512)):
        (tmp_path / name).write_bytes(encode_image(load_chest_pixels()[:side, :side]))
    text = "file,patient_id,view,age,edema\na,1,ANTEROPOSTERIOR,18 months,1\nb,2,PA,999,0\nc,3,,062Y,0\n"
    rows = validate_dataset(read_chest_set(write_table(tmp_path, text))).rows
    assert (list(rows["view"]), list(rows["age"].fillna(-1))) == (["AP", "PA", ""], [1.5, -1, 62])
    assert "1 of the 3 images" in capsys.readouterr().err
    with pytest.raises(DataError, match="row 3, column 'age': 'old' is not an age"):
        read_chest_set(write_table(tmp_path, text.replace("999", "old")))


def test_a_view_is_read_in_any_spelling_and_an_unknown_one_drops_no_row_in_silence(tmp_path):
    text = "file,patient_id,view,age,edema\na,1.0,P.A.,NA,1\nb,2,ap supine,50,0\nc,3,Lat,50,0\nd,4,Frontal,50,0\n"
    rows = read_chest_set(write_table(tmp_path, text)).rows
    assert rows[["patient", "view"]].values.tolist() == [["1", "PA"], ["2", "AP"], ["4", ""]]
    assert rows["age"].isna().tolist() == [True, False, False]
    with pytest.raises(DataError, match="row 4, column 'view': 'PAA'"):
        read_chest_set(write_table(tmp_path, text.replace("Lat", "PAA")))
