from pathlib import Path

import cv2
import numpy as np
import pytest
from typer.testing import CliRunner

from demur.bundles.loading import get_shipped_models_directory
from demur.cli.main import app
from demur.imaging.reader import read_image
from demur.schemas.preprocessing import ClipPreprocessing
from tests.samples import encode_image, load_chest_pixels, make_cine, make_cine_frames, make_zip


def run_frames(*arguments):
    return CliRunner().invoke(app, ["frames", *map(str, arguments)], catch_exceptions=False)


def test_each_clip_is_written_as_the_network_input(tmp_path):
    clip = make_cine(make_cine_frames())
    exam = {
        "a/1.dcm": clip,
        "b/1.dcm": clip,
        "still": make_cine(make_cine_frames()[:1]),
        "chest": encode_image(load_chest_pixels()),
        "note": b"hello",
    }
    (tmp_path / "exam.zip").write_bytes(make_zip(exam))
    lines = run_frames(tmp_path / "exam.zip", "--out", tmp_path / "out").output.splitlines()
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["001-1.png", "002-1.png"]
    assert lines[0].endswith("001-1.png, 75 beats a minute")
    assert lines[2].endswith("still: left out, still")
    assert all(": skipped." in line for line in lines[3:5])
    expected = read_image(clip, ClipPreprocessing(frames=16, size=80)).pixels
    tiled = cv2.imread(str(tmp_path / "out/001-1.png"), cv2.IMREAD_UNCHANGED)
    np.testing.assert_array_equal(tiled.reshape(4, 80, 4, 80).swapaxes(1, 2).reshape(16, 80, 80), expected)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--out", "."], "is not empty"),
        (["--out", "new"], "No file is a clip"),
        (["--out", "new", "--models", get_shipped_models_directory() / "chest"], "holds no echo model"),
    ],
)
def test_error_names_why_nothing_was_written(tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    Path("still.dcm").write_bytes(make_cine(make_cine_frames()[:1]))
    result = run_frames("still.dcm", *options)
    assert result.exit_code == 1
    assert cause in result.output
