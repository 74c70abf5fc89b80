"""Writes simulated studies as DICOM files, with the manifest that `demur-train echo` reads."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

import imagecodecs
import numpy as np
from numpy.random import Generator
from pydicom import Dataset, FileMetaDataset, encaps, uid
from rich.progress import track

from demur.errors import DemurError
from demur.imaging.dicom.header import SIMULATOR_MARK
from demur_training.datasets.labels import GRADES, PARASTERNAL
from demur_training.echo.simulator.anatomy import VIEWS, Valve
from demur_training.echo.simulator.scanner import COLUMNS, ROWS, render_scan

OTHER_VIEWS = tuple(view for view in VIEWS if view not in PARASTERNAL)
# Adjacent grades overlap, so even a perfect classifier is wrong for about one patient in thirty.
_PATIENT_SEVERITY_SD = 0.25
_CLIP_SEVERITY_SD = 0.12
_HIDDEN_VALVE_PROBABILITY = 0.15


def simulate_studies(output_directory: Path, studies: int, seed: int) -> None:
    """Write `studies` simulated studies and manifest.csv to `output_directory`, which must be new or empty."""
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise DemurError(f"{output_directory} is not empty. Choose a new directory.")
    rows: list[tuple[str, ...]] = []
    for study_index in track(range(studies), "Simulating", transient=True):
        rows.extend(_write_study(output_directory, study_index, seed))
    with (output_directory / "manifest.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([("file", "study_id", "patient_id", "view", "label"), *rows])


def sample_grade(rng: Generator) -> tuple[int, float]:
    """Sample a patient's grade index and the continuous severity of their valve."""
    grade = int(rng.integers(len(GRADES)))
    return grade, rng.normal(grade, _PATIENT_SEVERITY_SD)


def _write_study(output_directory: Path, study_index: int, seed: int) -> Iterator[tuple[str, ...]]:
    """Write the clips of one study, and yield a manifest row for each."""
    rng = np.random.default_rng([seed, study_index])
    name = f"study{study_index + 1:04}"
    patient = f"SIM-{seed}-{study_index + 1}"
    (grade, severity) = sample_grade(rng)
    heart_rate = rng.uniform(55, 105)
    views = [*PARASTERNAL, *rng.choice(PARASTERNAL, rng.integers(0, 4)), *rng.choice(OTHER_VIEWS, rng.integers(0, 3))]
    (output_directory / name).mkdir(parents=True)
    for index, view in enumerate(map(str, rng.permutation(views)), start=1):
        valve = None if rng.random() < _HIDDEN_VALVE_PROBABILITY else Valve(rng.normal(severity, _CLIP_SEVERITY_SD))
        clip = simulate_clip(view, valve, heart_rate * rng.uniform(0.95, 1.05), patient, rng)
        clip.InstanceNumber = index
        if rng.random() < 0.2:  # recorded with no ECG leads
            del clip.HeartRate
        (output_directory / name / f"{index}.dcm").write_bytes(encode_dicom(clip))
        yield f"{name}/{index}.dcm", name, patient, view, GRADES[grade]


def simulate_clip(view: str, valve: Valve | None, heart_rate: float, patient: str, rng: Generator) -> Dataset:
    """Return a cine of about two heartbeats. All clips of one `patient` share a study UID."""
    period_ms = 60_000 / heart_rate
    frame_time_ms = float(rng.choice([33.3, 40]))
    frames = render_scan(view, valve, np.arange(0, rng.uniform(1.8, 2.1) * period_ms, frame_time_ms), period_ms, rng)
    clip = Dataset()
    clip.file_meta = FileMetaDataset()
    clip.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
    clip.SOPClassUID = uid.UltrasoundMultiFrameImageStorage
    clip.SOPInstanceUID = uid.generate_uid(entropy_srcs=[patient, str(rng.random())])
    clip.SeriesInstanceUID = uid.generate_uid(entropy_srcs=[patient, "series"])
    clip.StudyInstanceUID = uid.generate_uid(entropy_srcs=[patient, "study"])
    clip.PatientID = patient
    clip.PatientName = "Simulated^Study"
    clip.Modality = "US"
    clip.Manufacturer = SIMULATOR_MARK
    clip.HeartRate = round(heart_rate)
    clip.FrameTime = frame_time_ms
    clip.FrameIncrementPointer = 0x00181063
    clip.NumberOfFrames = len(frames)
    clip.Rows = ROWS
    clip.Columns = COLUMNS
    clip.SamplesPerPixel = 1
    clip.PhotometricInterpretation = "MONOCHROME2"
    clip.BitsAllocated = 8
    clip.BitsStored = 8
    clip.HighBit = 7
    clip.PixelRepresentation = 0
    clip.LossyImageCompression = "01"
    clip.add_new(
        "PixelData", "OB", encaps.encapsulate([bytes(imagecodecs.jpeg8_encode(frame, level=85)) for frame in frames])
    )
    return clip


def encode_dicom(clip: Dataset) -> bytes:
    stream = io.BytesIO()
    clip.save_as(stream, enforce_file_format=True)
    return stream.getvalue()
