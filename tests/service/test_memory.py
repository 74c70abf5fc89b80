"""Checks the memory formula in docs/deployment.md at a quarter of the pixel limit (see `benchmarks.memory`)."""

import pytest

from benchmarks import memory
from tests.samples import encode_image, load_chest_pixels

SIDE = memory.SIDE // 2


@pytest.mark.parametrize("case", ["uncompressed", "JPEG-LS in YBR", "PNG with alpha", "TIFF of floats"])
def test_large_radiograph_stays_within_the_memory_formula(server, monkeypatch, case):
    monkeypatch.setattr(memory, "SIDE", SIDE)
    body = memory.CASES[f"radiograph, {case}"]()
    server.post(
        "/predict", files=[("file", encode_image(load_chest_pixels()[top:])) for top in range(4)]
    )  # warms up every decoder
    memory.read_peak_memory(server)
    idle = sum(memory.read_peak_memory(server))
    assert server.post("/predict", content=body).status_code == 200
    assert sum(memory.read_peak_memory(server)) - idle < 3 * len(body) + memory.DECODER_BYTES / 4
