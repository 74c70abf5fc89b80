"""Unsupported archives, the encoding of member names, and how often a batch opens a zip."""

import zipfile

import pytest
from rich.progress import Progress

from demur import InputError
from demur.cli.batch.runner import write_batch
from demur.schemas.options import PredictOptions
from tests.deployment.studies import make_study_radiograph, make_study_tags
from tests.samples import (
    make_zip,
)
from tests.service.exports import make_patient_clip, write_files


def test_deflate64_and_disc_images_are_named_with_a_remedy(predictor):
    archive = bytearray(make_zip({"a.dcm": make_patient_clip("one")}))
    archive[archive.rindex(b"PK\x01\x02") + 10] = 9  # the compression method in the central directory
    with pytest.raises(InputError, match=r"Deflate64.*Extract the zip"):
        predictor.predict(bytes(archive))
    with pytest.raises(InputError, match=r"disc image.*Mount or extract"):
        predictor.predict(bytes(0x8000) + b"\x01CD001" + bytes(2042))


def test_gbk_member_name_can_be_restored_as_documented(predictor):
    archive = make_zip({"XXXX.dcm": make_patient_clip("one")}).replace(b"XXXX.dcm", "张三.dcm".encode("gbk"))
    (name,) = predictor.predict(archive).results[0].files
    assert name.encode("cp437").decode("gbk") == "upload/张三.dcm"


def test_batch_opens_each_zip_twice_however_its_studies_interleave(predictor, tmp_path, monkeypatch):
    studies = [make_study_tags() for _ in range(4)]
    members = {f"{index}.dcm": make_study_radiograph(tags, ViewPosition="LL") for index, tags in enumerate(studies)}
    directory = write_files(tmp_path / "in", {f"{index}.zip": make_zip(members) for index in range(7)})
    opened = []
    zip_class = zipfile.ZipFile
    monkeypatch.setattr(zipfile, "ZipFile", lambda stream: opened.append(stream.name) or zip_class(stream))
    write_batch(predictor, [directory], PredictOptions(), tmp_path / "out.csv", Progress(disable=True))
    assert len(opened) == 2 * 7  # once to plan, and once to read
