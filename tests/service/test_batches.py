import csv
import io
import os
import random
import subprocess
import tracemalloc
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.progress import Progress

from demur import DemurError, Predictor
from demur.cli.batch import checkpoint
from demur.cli.batch.runner import write_batch
from demur.exporters.tables import format_csv
from demur.schemas.options import PredictOptions
from tests.deployment.studies import make_study_radiograph, make_study_tags
from tests.programs import wait_until
from tests.samples import make_zip
from tests.servers import BIN, run_demur
from tests.service.exports import deflate_dicom, make_patient_clip, write_files


def run_batch(predictor, paths, output_path, **options):
    return write_batch(predictor, paths, PredictOptions(**options), output_path, Progress(disable=True))


def parse_sorted_rows(text):
    return sorted(csv.reader(io.StringIO(text)))


@pytest.mark.parametrize("group", [None, "study", "folder"])
def test_rows_equal_those_of_one_prediction(predictor, export, tmp_path, group):
    prediction = predictor.predict(export, group=group)
    counts = run_batch(predictor, [export], tmp_path / "out.csv", group=group)

    assert parse_sorted_rows((tmp_path / "out.csv").read_text()) == parse_sorted_rows(format_csv(prediction.rows()))
    assert sum(counts[""].values()) == len(prediction.skipped)
    studies = {
        result.files[0].rpartition("/")[2]: (len(result.files), result.complete) for result in prediction.results
    }
    expected = {"scattered-1": (3, True), "cut-1": (1, False), "beside-1": (1, False), "zipped-1": (1, True)}
    assert expected.items() <= studies.items()


def test_damaged_file_argument_makes_every_study_incomplete(predictor, export, tmp_path):
    paths = [export / "e", export / "a/scattered-1", export / "b/nameless"]
    run_batch(predictor, paths, tmp_path / "out.csv")
    assert parse_sorted_rows((tmp_path / "out.csv").read_text()) == parse_sorted_rows(
        format_csv(predictor.predict(*paths).rows())
    )
    assert "incomplete_study" in (tmp_path / "out.csv").read_text()


FILES = st.tuples(
    st.sampled_from(["a", "a/b", "c", "c/1.zip", "2.zip"]),
    st.sampled_from(["one", "two"]),
    st.integers(0, 1),
    st.sampled_from([bytes, bytes, deflate_dicom, lambda data: data[:150], lambda data: data[:-500]]),
)


@settings(max_examples=12)
@given(st.lists(FILES, max_size=6), st.booleans())
def test_rows_equal_one_prediction_for_any_layout_and_damage(predictor, tmp_path_factory, files, by_name):
    root = tmp_path_factory.mktemp("layout")
    contents_by_path = {"a": {"whole": make_patient_clip("one")}}
    for number, (location, patient, seed, change) in enumerate(files):
        contents_by_path.setdefault(location, {})[f"IM{number}"] = change(make_patient_clip(patient, seed))
    for location, contents in contents_by_path.items():
        write_files(root, {location: make_zip(contents)}) if location.endswith(".zip") else write_files(
            root / location, contents
        )
    paths = sorted(root.iterdir()) if by_name else [root]
    output_path = root.with_suffix(".csv")
    run_batch(predictor, paths, output_path)
    assert parse_sorted_rows(output_path.read_text()) == parse_sorted_rows(format_csv(predictor.predict(*paths).rows()))


class SimulatedKill(BaseException):
    pass


def test_run_interrupted_at_every_write_resumes_to_identical_bytes(predictor, export, tmp_path, monkeypatch):
    """Each run ends at its second new append: before it, in the middle of it, or just after it."""
    run_batch(predictor, [export], tmp_path / "whole.csv")
    append = checkpoint.BatchCheckpoint._append
    rng = random.Random(0)
    output_path = tmp_path / "out.csv"
    appends = []

    def interrupt_append(self, data):
        appends.append(data)
        if len(appends) < 3:
            return append(self, data)
        append(self, data[: rng.choice([0, len(data), rng.randint(0, len(data))])])
        raise SimulatedKill

    monkeypatch.setattr(checkpoint.BatchCheckpoint, "_append", interrupt_append)
    monkeypatch.setattr(checkpoint, "_SAVE_INTERVAL_S", 0)
    sizes = set()
    while not output_path.exists() or output_path.stat().st_size < (tmp_path / "whole.csv").stat().st_size:
        appends.clear()
        with suppress(SimulatedKill):
            run_batch(predictor, [export], output_path)
        sizes.add(output_path.stat().st_size)
        assert not any(
            word in checkpoint.get_checkpoint_path(output_path).read_bytes() for word in (b"Testname", b"P-4711")
        )
    assert output_path.read_bytes() == (tmp_path / "whole.csv").read_bytes()
    assert len(sizes) > 5


def test_the_command_killed_at_random_moments_resumes_and_ends_with_a_summary(predictor, tmp_path):
    directory = write_files(
        tmp_path / "in",
        {f"{number}.dcm": make_study_radiograph(make_study_tags()) for number in range(16)} | {"a.txt": b"a"},
    )
    expected = format_csv(predictor.predict(directory).rows())
    output_path = directory / "results.csv"
    rng = random.Random(1)
    arguments = ["predict", directory, "--models", "chest", "--out", output_path]
    size = 0
    for _ in range(2):
        target_size = size + rng.randint(200, len(expected) // 8)
        with subprocess.Popen([BIN / "demur", *arguments]) as process:
            wait_until(
                lambda target_size=target_size: output_path.exists() and output_path.stat().st_size > target_size
            )
            process.kill()
        size = output_path.stat().st_size
    printed = run_demur(*arguments).stdout

    assert output_path.read_text() == expected
    assert "Skipped files: 1 unsupported_format" in printed
    assert f"is complete: {len(expected.splitlines()) - 1} rows" in printed


def test_finished_run_is_idempotent_and_rejects_changes(predictor, tmp_path):
    directory = write_files(tmp_path / "in", {"1.dcm": make_patient_clip("one")})
    output_path = tmp_path / "out.csv"
    counts = run_batch(predictor, [directory], output_path)
    written = output_path.read_bytes()
    write_files(directory, {"Thumbs.db": bytes(99)})
    assert run_batch(predictor, [directory], output_path) == counts
    assert b"1.dcm" not in checkpoint.get_checkpoint_path(output_path).read_bytes()

    with pytest.raises(DemurError, match="other options"):
        run_batch(predictor, [directory], output_path, tau=0.3)
    with Predictor("echo", "cpu") as other, pytest.raises(DemurError, match="other models"):
        run_batch(other, [directory], output_path)
    with checkpoint.open_checkpoint(output_path), pytest.raises(DemurError, match="Another run"):
        run_batch(predictor, [directory], output_path)
    for edited in (written + b"mine\n", written.replace(b"files", b"Files"), written[:50]):
        output_path.write_bytes(edited)
        with pytest.raises(DemurError, match="was changed"):
            run_batch(predictor, [directory], output_path)
        assert output_path.read_bytes() == edited
    os.utime(directory / "1.dcm", (0, 0))
    with pytest.raises(DemurError, match="other files"):
        run_batch(predictor, [directory], output_path)

    output_path.unlink()
    run_batch(predictor, [directory], output_path)
    assert output_path.read_bytes().startswith(written)


def test_missing_input_directory_stops_run_without_skipping_files(predictor, tmp_path):
    directory = write_files(
        tmp_path / "share", {f"{number}.dcm": make_patient_clip(f"patient {number}") for number in range(2)}
    )

    class DisconnectingProgress(Progress):
        def track(self, steps, *_, description):
            if description == "Reading":
                directory.rename(tmp_path / "away")
            return steps

    with pytest.raises(DemurError, match=r"0\.dcm has changed or gone"):
        write_batch(predictor, [directory], PredictOptions(), tmp_path / "out.csv", DisconnectingProgress())
    (tmp_path / "away").rename(directory)
    run_batch(predictor, [directory], tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == format_csv(predictor.predict(directory).rows())


def test_a_file_that_no_run_wrote_is_never_overwritten(predictor, export, tmp_path):
    (output_path := tmp_path / "mine.csv").write_text("mine\n")
    with pytest.raises(DemurError, match="not this run's"):
        run_batch(predictor, [export], output_path)
    assert (output_path.read_text(), list(tmp_path.iterdir())) == ("mine\n", [output_path])
    with pytest.raises(DemurError, match="writes CSV"):
        run_batch(predictor, [export], tmp_path / "out.XLSX")
    with pytest.raises(DemurError, match="cannot be written"):
        run_batch(predictor, [export], tmp_path / "absent/out.csv")


def test_memory_does_not_grow_with_the_number_of_files(predictor, tmp_path):
    traced_bytes = []

    class MemorySamplingProgress(Progress):
        """Samples the final memory use. The peak depends on how many threads hold a read buffer at once."""

        def track(self, steps, total=None, *, description):
            for done, step in enumerate(steps, start=1):
                if done == total:
                    traced_bytes.append(tracemalloc.get_traced_memory()[0])
                yield step

    for count in (700, 1700):
        directory = write_files(
            tmp_path / str(count), {f"{number // 100}/{number}.txt": b"a" for number in range(count)}
        )
        tracemalloc.start()
        counts = write_batch(
            predictor, [directory], PredictOptions(), tmp_path / f"{count}.csv", MemorySamplingProgress()
        )
        tracemalloc.stop()
        assert counts == {"": {"unsupported_format": count}}
    assert traced_bytes[1] - traced_bytes[0] < 300 * 1000  # keeping each file's row would take more than 1,000 bytes


@pytest.mark.parametrize("step", [0, 2])
@pytest.mark.parametrize("change", ["delete", "replace", "edit"])
def test_output_changed_during_the_run_is_an_error(predictor, tmp_path, monkeypatch, change, step):
    directory = write_files(tmp_path / "in", {f"{number}.txt": b"a" for number in range(3)})
    output_path = tmp_path / "out.csv"
    monkeypatch.setattr(checkpoint, "_SAVE_INTERVAL_S", 0)

    class InterferingProgress(Progress):
        def track(self, steps, *_, description):
            for index, item in enumerate(steps):
                if description == "Reading" and index == step:
                    content = output_path.read_bytes()
                    output_path.unlink()
                    if change != "delete":
                        output_path.write_bytes(b"mine\n" if change == "replace" else content.upper())
                yield item

    with pytest.raises(DemurError, match=r"out\.csv was changed"):
        write_batch(predictor, [directory], PredictOptions(), output_path, InterferingProgress())
    if change == "replace":
        assert output_path.read_bytes() == b"mine\n"
    output_path.unlink(missing_ok=True)
    assert run_batch(predictor, [directory], output_path) == {"": {"unsupported_format": 3}}


def test_lock_file_does_not_block_a_resume_and_a_changed_input_is_named(predictor, tmp_path):
    directory = write_files(tmp_path / "in", {"1.dcm": make_patient_clip("one")})
    output_path = directory / "out.csv"
    counts = run_batch(predictor, [directory], output_path)
    write_files(
        directory, {".~lock.out.csv#": b",user,host,08.01.2027 10:00,;", "~$audit.xlsx": b"\x04user" + bytes(160)}
    )
    assert run_batch(predictor, [directory], output_path) == counts
    write_files(directory, {"2.dcm": make_patient_clip("two")})
    with pytest.raises(DemurError, match=r"in/2\.dcm is new or has changed"):
        run_batch(predictor, [directory], output_path)
