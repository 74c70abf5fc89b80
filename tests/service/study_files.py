"""Helpers that build the files of a study, and predict on them through each interface."""

import io

import numpy as np
from rich.progress import Progress

from demur.cli.batch.runner import write_batch
from demur.exporters.tables import format_csv
from demur.schemas.options import PredictOptions
from tests.deployment.studies import parse_dicom_bytes
from tests.samples import (
    load_chest_pixels,
)

MAN = {"PatientSex": "M", "PatientBirthDate": "19530402", "AccessionNumber": "A3", "IssuerOfPatientID": "North"}
WOMAN = {"PatientSex": "F", "PatientBirthDate": "19940817", "AccessionNumber": "A4", "IssuerOfPatientID": "South"}


def crop_chest(row_count):
    """Return the sample radiograph without its first `row_count` rows, so that it is no duplicate."""
    return np.ascontiguousarray(load_chest_pixels()[row_count:])


def retag_dicom(data, tags):
    dataset = parse_dicom_bytes(data)
    dataset.update(tags)
    stream = io.BytesIO()
    dataset.save_as(stream)
    return stream.getvalue()


def post_files(server, files, query="", accept="application/json"):
    return server.post(f"/predict?{query}", files=[("file", file) for file in files], headers={"accept": accept})


def list_decisions(prediction):
    return {verdict.decision for result in prediction.results for verdict in result.iter_verdicts()}


def assert_batch_matches(predictor, directory, group):
    """Assert that a batch over `directory` writes the rows of one prediction, and return that prediction."""
    output_path = directory.with_suffix(".csv")
    write_batch(predictor, [directory], PredictOptions(group=group), output_path, Progress(disable=True))
    prediction = predictor.predict(directory, group=group)
    assert sorted(output_path.read_text().splitlines()) == sorted(format_csv(prediction.rows()).splitlines())
    return prediction
