"""Parsing and validation of the view, body part, species, series and age tags."""

import itertools
import json
from datetime import date
from importlib.resources import files

import numpy as np
import pytest
from pydicom import uid

from demur import InputError
from demur.imaging.dicom.dataset import parse_dicom
from demur.imaging.dicom.header import ImageContent, read_header
from demur.imaging.reader import read_image
from demur.imaging.terms import parse_age_years, parse_view
from demur.schemas.preprocessing import ClipPreprocessing, RadiographPreprocessing
from tests.samples import encode_image, load_chest_pixels, make_cine, make_cine_frames, make_dicom, make_sequence_item

SMALL = load_chest_pixels()[::10, ::10]


def read(data, **options):
    return read_image(data, RadiographPreprocessing(size=32), ClipPreprocessing(frames=4, size=32), **options)


def make_header(**tags):
    return read_header(parse_dicom(make_dicom(SMALL, **tags)))


def make_code_sequence(value, scheme="SCT", meaning="", **tags):
    return [make_sequence_item(CodeValue=value, CodingSchemeDesignator=scheme, CodeMeaning=meaning, **tags)]


VIEWS = {
    "PA": "PA|POSTEROANTERIOR|postero-anterior|Thorax p.a. stehend|P/A|CHEST_PA|view: PA|Tórax PA|PA portable|W030 PA",
    "AP": "AP|ANTEROPOSTERIOR|AP_horizontal|a.p.|Antéro-postérieur|APSupine|CHEST AP PORTABLE|Thorax im Liegen"
    "|Thorax de face au lit|TORAX DECUBITO SUPINO|décubitus dorsal|AP and lateral|Portable chest|Thorax A/P",
    "FRONTAL": "frontal|PA and lateral|CHEST PA/LAT|PA & LAT|PA LAT|Thorax face et profil|TORAX PA Y LATERAL"
    "|pa + seitlich|PA or AP|PA and left lateral decubitus|胸部正面",
    "LATERAL": "L|LL|RL|LAT|LEFT_LATERAL|XTABLE LATERAL|SWIMMERS|PERFIL|SEITLICH|Thorax profil|Latéral|Torace LL"
    "|lateraal|胸部側面|Portable lateral",
    "OBLIQUE": "LAO|RPO|OBLICUA|AP oblique|schräg",
    "DECUBITUS": "AP LLD|RLD|CHEST LEFT LATERAL DECUBITUS|Chest AP decub|Linksseitenlage",
    "AXIAL": "AP AXIAL|Chest lordotic",
    None: "|unknown|CHEST|Chest 2 views|Thorax 2 Ebenen|latest|apex|RLL pneumonia|patient",
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_is_known_by_any_of_its_names(view):
    names = VIEWS[view].split("|")
    assert {name: parse_view(name) for name in names} == dict.fromkeys(names, view)


@pytest.mark.parametrize(
    ("tags", "view"),
    [
        ({"ViewPosition": "ANTEROPOSTERIOR"}, "AP"),
        ({"ViewCodeSequence": make_code_sequence("399348003")}, "AP"),
        ({"ViewCodeSequence": make_code_sequence("R-10206", "SRT")}, "AP"),
        ({"ViewCodeSequence": make_code_sequence("R-10214", "SNM3")}, "PA"),
        ({"ViewCodeSequence": make_code_sequence("7", "99LOCAL", "antero-posterior")}, "AP"),
        ({"SeriesDescription": "Chest", "ProtocolName": "Thorax ap"}, "AP"),
        ({"ViewPosition": "FRONTAL", "SeriesDescription": "AP"}, "AP"),
        ({"ViewPosition": "PA", "SeriesDescription": "AP"}, "PA"),
        ({"ViewPosition": "PA", "SeriesDescription": "PA and lateral", "ProtocolName": "Lateral"}, "PA"),
        ({"SeriesDescription": "PA", "ProtocolName": "PA and lateral", "StudyDescription": "Lateral"}, "PA"),
        ({"SeriesDescription": "CHEST PA AND LATERAL"}, None),
    ],
)
def test_the_view_comes_from_the_best_tag(tags, view):
    assert read(make_dicom(SMALL, **tags)).header.view == view


@pytest.mark.parametrize(
    ("tags", "code", "message"),
    [
        ({"Modality": "CT"}, "unsupported_modality", "CT"),
        ({"BodyPartExamined": "KNEE"}, "unsupported_body_part", "KNEE"),
        ({"BodyPartExamined": "TSPINE"}, "unsupported_body_part", "TSPINE"),
        ({"BodyPartExamined": "THORACIC SPINE"}, "unsupported_body_part", "THORACIC SPINE"),
        ({"BodyPartExamined": "COLUMNA TORACICA"}, "unsupported_body_part", "COLUMNA"),
        ({"AnatomicRegionSequence": make_code_sequence("122495006")}, "unsupported_body_part", "Thoracic spine"),
        ({"AnatomicRegionSequence": make_code_sequence("T-D9200", "SRT")}, "unsupported_body_part", "Knee"),
        ({"SeriesDescription": "BWS ap"}, "unsupported_body_part", "BWS"),
        ({"BodyPartExamined": "CHEST PHANTOM"}, "unsupported_body_part", "PHANTOM"),
        ({"BodyPartExamined": "LEFT KIDNEY"}, "unsupported_body_part", "KIDNEY"),
        ({"AnatomicRegionSequence": make_code_sequence("69695003")}, "unsupported_body_part", "Stomach"),
        ({"AnatomicRegionSequence": make_code_sequence("42575006")}, "unsupported_body_part", "Sella"),
        ({"ViewPosition": "LL"}, "unsupported_view", "LL"),
        ({"ViewCodeSequence": make_code_sequence("399173006")}, "unsupported_view", "left lateral"),
        ({"ViewCodeSequence": make_code_sequence("R-10232", "SRT")}, "unsupported_view", "right lateral"),
        ({"SeriesDescription": "Lateral", "ProtocolName": "PA and lateral"}, "unsupported_view", "Lateral"),
        ({"ViewPosition": "AP", "SeriesDescription": "Right decubitus"}, "unsupported_view", "decubitus"),
        ({"PatientOrientation": ["R", "F"]}, "unsupported_view", "mirrored"),
        ({"PatientSpeciesDescription": "Felis catus"}, "unsupported_species", "Felis"),
        ({"PatientSpeciesDescription": "Non-human primate"}, "unsupported_species", "primate"),
        ({"PatientSpeciesCodeSequence": make_code_sequence("448771007")}, "unsupported_species", "Canis"),
        ({"PatientBreedDescription": "Beagle"}, "unsupported_species", "Beagle"),
        ({"ImageType": ["DERIVED", "PRIMARY", "", "SOFT_TISSUE"]}, "unsupported_series", "SOFT_TISSUE"),
        ({"SeriesDescription": "PA Bone"}, "unsupported_series", "PA Bone"),
        ({"SeriesDescription": "Thorax Weichteilbild"}, "unsupported_series", "Weichteil"),
        ({"DerivationDescription": "ClearRead Bone Suppression"}, "unsupported_series", "ClearRead"),
        ({"PresentationIntentType": "FOR PROCESSING"}, "for_processing", "FOR PRESENTATION"),
        ({"Rows": 60_000, "Columns": 60_000}, "too_large", "60000"),
    ],
)
def test_an_unsupported_tag_value_is_rejected_and_named(tags, code, message):
    with pytest.raises(InputError, match=message) as raised:
        read(make_dicom(SMALL, **tags))
    assert raised.value.code == code


@pytest.mark.parametrize(
    "tags",
    [
        *({"BodyPartExamined": part} for part in ("CHEST", "PORT CHEST", "THORAX", "CHESTABDOMEN", "")),
        *({"Modality": modality} for modality in ("DX", "DR", "XR", "RX", "OT", "")),
        {"AnatomicRegionSequence": make_code_sequence("416550000")},  # chest and abdomen
        {"BodyPartExamined": "CHEST", "StudyDescription": "Hip, before surgery"},
        {"SeriesDescription": "PA, arms raised", "StudyDescription": "Chest"},
        {"PatientSpeciesDescription": "Homo sapiens", "PatientSpeciesCodeSequence": make_code_sequence("337915000")},
        {"SeriesDescription": "Dual energy standard", "ProtocolName": "Chest with bone and soft tissue"},
        {"SeriesDescription": "Chest without bone suppression"},
        {"DerivationDescription": "Grid line suppression, noise suppression"},
        {"PatientOrientation": ["L", "F"]},
    ],
    ids=str,
)
def test_a_standard_chest_radiograph_is_accepted_under_any_of_its_names(tags):
    assert (read(make_dicom(SMALL, **tags)).pixels == read(make_dicom(SMALL)).pixels).all()


def find_error_code(**tags):
    """Return the code with which a radiograph with `tags` is rejected, or None."""
    try:
        read(make_dicom(SMALL, **tags))
    except InputError as error:
        return error.code
    return None


def test_only_the_upright_frontal_orientation_is_accepted():
    for row, column in itertools.product("LRAPHF", repeat=2):
        expected = None if (row, column) == ("L", "F") else "unsupported_view"
        assert find_error_code(PatientOrientation=[row, column]) == expected, (row, column)
    for orientation in (["LP", "FR"], ["L", ""], ["", ""], "UNKNOWN"):
        assert find_error_code(PatientOrientation=orientation) is None


def test_a_rotated_frontal_view_counts_in_its_study_and_a_lateral_view_does_not():
    assert make_header(PatientOrientation=["F", "L"]).content is ImageContent.FRONTAL_CHEST
    assert make_header(PatientOrientation=["A", "F"], ViewPosition="PA").content is ImageContent.FRONTAL_CHEST
    assert make_header(PatientOrientation=["F", "A"]).content is ImageContent.OTHER


def test_every_standard_body_part_outside_the_chest_is_rejected():
    standard_terms = json.loads(files("highdicom").joinpath("_standard/anatomic_regions.json").read_text())
    accepted = {term for term in standard_terms if find_error_code(BodyPartExamined=term) != "unsupported_body_part"}
    chest_terms = {term for term in standard_terms if "CHEST" in term}
    assert accepted == chest_terms | {"THORAX", "LUNG", "HEART", "MEDIASTINUM", "TRUNK", "UPPERTRUNK", "CARDIOVASCSYS"}


@pytest.mark.parametrize(
    ("text", "years"),
    [
        *((f"20 {unit}", 20 / 365.25) for unit in ("jours", "Tage", "días", "giorni", "dagen", "days old", "d")),
        *((f"20 {unit}", 20 / 52.18) for unit in ("semaines", "Wochen", "semanas", "settimane", "wks")),
        *((f"20 {unit}", 20 / 12) for unit in ("mois", "Monate", "meses", "maanden")),
        *((f"20 {unit}", 20) for unit in ("ans", "Jahre", "años", "anni", "jaar", "y/o", "years old", "岁")),
        ("24 heures", 1 / 365.25),
        ("3-week-old", 3 / 52.18),
        ("1 an et 6 mois", 1.5),
        ("1 año y 6 meses", 1.5),
        ("2y3m", 2.25),
        ("20 J", None),
        ("20 dni", None),
        ("20-29", None),
        ("123456", None),
    ],
)
def test_an_age_unit_is_matched_as_a_whole_word(text, years):
    assert parse_age_years(text) == pytest.approx(years)


@pytest.mark.filterwarnings("ignore:Invalid value for VR AS")
def test_an_age_tag_in_days_is_a_child_and_an_ambiguous_unit_needs_the_dates(predictor):
    (result,) = predictor.predict(make_dicom(load_chest_pixels(), PatientAge="20 jours")).results
    assert {verdict.reason for verdict in result.findings.values()} == {"outside_domain"}
    with pytest.raises(InputError, match="PatientAge is '020J'"):
        predictor.predict(make_dicom(load_chest_pixels(), PatientAge="020J"))
    dated = make_dicom(SMALL, PatientAge="020J", PatientBirthDate="20000101", StudyDate="20200614")
    assert read(dated).header.age_years == 20


def test_an_age_is_read_in_any_unit_and_a_placeholder_is_none():
    ages = {"062Y": 62, "62": 62, "62 years": 62, "018M": 1.5, "6.5Y": 6.5, "6,5": 6.5, "0.5Y": 0.5, "000D": 0}
    ages |= dict.fromkeys(("000Y", "0", "999Y", "999M", "412Y", "", "adult", "-1"))
    assert {text: parse_age_years(text) for text in ages} == ages


@pytest.mark.parametrize(
    ("tags", "years"),
    [
        ({"PatientAge": "062Y", "PatientBirthDate": "20200101", "StudyDate": "20200614"}, 62),
        ({"PatientBirthDate": "20100615", "StudyDate": "20200614"}, 9),
        ({"PatientBirthDate": "20100615", "ContentDate": "20200615"}, 10),
        ({"PatientBirthDate": "20100615", "StudyDate": "19000101", "AcquisitionDateTime": "20180701093000"}, 8),
        ({"PatientAge": "000Y", "PatientBirthDate": "19600101", "SeriesDate": "20200614"}, 60),
        ({"PatientAge": "000D", "PatientBirthDate": "19600101", "StudyDate": "20200614"}, 60),
        ({"PatientAge": "999Y", "PatientBirthDate": "20200101", "StudyDate": "20200614"}, 0),
        ({"PatientBirthDate": f"{date.today().year - 5}0101"}, 5),
        ({"PatientBirthDate": "19600101"}, None),
        ({"PatientBirthDate": "19000101", "StudyDate": "20200614"}, None),
        ({"PatientBirthDate": "20200614", "StudyDate": "20200614", "InstanceCreationDate": "20240101"}, None),
        ({}, None),
    ],
)
def test_age_comes_from_the_best_tag(tags, years):
    assert make_header(**tags).age_years == years


@pytest.mark.parametrize(
    ("tags", "heart"),
    [
        ({"BodyPartExamined": "HEART"}, True),
        ({"AnatomicRegionSequence": make_code_sequence("T-32000", "SRT")}, True),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "TTE", "0001"]}, True),
        ({"ImageType": ["DERIVED", "PRIMARY", "EPICARDIAL"]}, True),
        ({"StudyDescription": "Exercise Echocardiogram"}, True),
        ({"StudyDescription": "Echokardiographie"}, True),
        ({"ProtocolName": "Adult Echo"}, True),
        ({"StudyDescription": "ECHO 2D COMPLETE W/ DOPPLER"}, True),
        ({}, False),
        ({"BodyPartExamined": "CHEST"}, False),
        ({"StudyDescription": "Fetal echocardiogram"}, False),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "FETAL HEART"]}, False),
        ({"BodyPartExamined": "HEART", "StudyDescription": "OB 2nd trimester"}, False),
        ({"BodyPartExamined": "LIVER", "ProtocolName": "Cardiac"}, False),
        ({"StudyDescription": "Echo schildklier"}, False),
        ({"StudyDescription": "Échographie abdominale"}, False),
        ({"StudyDescription": "Carotid duplex", "ImageType": ["ORIGINAL", "PRIMARY", "CARDIOLOGY"]}, False),
    ],
    ids=str,
)
def test_a_clip_is_cardiac_only_if_its_tags_name_the_heart_and_no_other_organ(tags, heart):
    assert make_header(**tags).is_cardiac is heart


@pytest.mark.parametrize(
    ("description", "expected"), [("Echo child", True), ("Children's echo", True), ("Echo, Child-Pugh C", False)]
)
def test_a_description_names_a_child_but_the_child_pugh_score_does_not(description, expected):
    assert make_header(StudyDescription=description).is_paediatric is expected


def test_the_header_has_the_accession_date_sex_and_scanner():
    actual = make_header(
        AccessionNumber="A17", StudyDate="20200614", PatientSex="F", Manufacturer="Acme", ManufacturerModelName="DR 7"
    )
    assert (actual.accession, actual.study_date, actual.sex, actual.scanner) == ("A17", "2020-06-14", "F", "Acme DR 7")
    empty = make_header()
    assert {empty.accession, empty.study_date, empty.sex, empty.scanner} == {None}


@pytest.mark.parametrize("encode", [encode_image, make_dicom])
def test_the_longer_side_as_stored_must_reach_the_smallest_size(encode):
    assert read(encode(np.pad(SMALL, ((87, 87), (0, 0)))), min_side_px=224).shape == (224, 47)
    with pytest.raises(InputError, match="too small: 223 x 223") as raised:
        read(encode(load_chest_pixels()[:223, :223]), min_side_px=224)
    assert raised.value.code == "too_small"


def test_a_secondary_capture_is_a_cine_unless_it_is_a_stack_of_radiographs():
    capture = {"Modality": "OT", "SOPClassUID": uid.MultiFrameGrayscaleByteSecondaryCaptureImageStorage}
    assert read(make_cine(make_cine_frames(), **capture)).pixels.shape == (4, 32, 32)
    for frames, tags in ((2, {}), (12, {"BodyPartExamined": "CHEST"})):
        with pytest.raises(InputError, match=f"{frames} frames"):
            read(make_dicom(np.stack([SMALL] * frames), frames=frames, **capture, **tags))
