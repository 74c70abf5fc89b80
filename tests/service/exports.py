"""Builds a directory with every kind of file in a PACS export, for comparing the ways of reading it."""

import io
from functools import cache

import numpy as np
from pydicom import uid

from tests.deployment.studies import make_study_radiograph, make_study_tags, parse_dicom_bytes
from tests.samples import encode_image, encode_video, load_chest_pixels, make_cine_frames, make_simulated_clip, make_zip


def write_files(directory, files):
    for name, data in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(data)
    return directory


@cache
def make_patient_clip(patient, seed=0):
    return make_simulated_clip("PLAX", 0, patient, seed)


def deflate_dicom(data):
    dataset = parse_dicom_bytes(data)
    stream = io.BytesIO()
    if dataset.file_meta.TransferSyntaxUID.is_compressed:
        dataset.decompress(generate_instance_uid=False)
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    dataset.save_as(stream)
    return stream.getvalue()


def write_mixed_export(directory):
    """Write the export. The echo studies `scattered` and `zipped` are complete; `cut` and `beside` lack a clip."""
    tags = make_study_tags(AccessionNumber="=1+1")
    image = make_study_radiograph(tags)
    video_data = encode_video(make_cine_frames(), directory / "made.mp4")
    (directory / "made.mp4").unlink()
    files = {
        "a/scattered-1": make_patient_clip("scattered"),
        "a/cut-1": make_patient_clip("cut"),
        'a/a "film"; é,1.dcm': image,
        "a/Thumbs.db": bytes(600),
        "b/beside-1": make_patient_clip("beside"),
        "b/nameless": make_patient_clip("beside", 1)[:150],
        "b/picture.png": encode_image(load_chest_pixels()),
        "c/copy.dcm": image,
        "c/lateral.dcm": make_study_radiograph(tags, ViewPosition="LL"),
        "c/scattered-2": deflate_dicom(make_patient_clip("scattered", 1)),
        "d/cut-2": make_patient_clip("cut", 1)[:-500],
        "d/second.dcm": make_study_radiograph(tags, np.ascontiguousarray(load_chest_pixels()[10:])),
        "e/plax/1.mp4": video_data,
        "e/psax/2.mp4": video_data,
        "f/1.mp4": video_data,
        "f/broken.zip": make_zip({"a": video_data})[:-40],
        "f/whole.zip": make_zip(
            {"x/zipped-1": make_patient_clip("zipped"), "scattered-3": make_patient_clip("scattered", 2), "a.txt": b"a"}
        ),
    }
    write_files(directory, files)
    (directory / "e/link.txt").symlink_to(directory / "gone")
    return directory
