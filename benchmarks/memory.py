"""Peak memory for the largest input of each kind, against the formula in docs/deployment.md. Linux only.

python -m benchmarks.memory [WORD]    runs only the cases whose names contain WORD
"""

import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
from pydicom import uid

from benchmarks.timing import post
from demur.imaging.limits import MAX_FRAMES, MAX_PIXELS
from tests.samples import (
    JPEG_XL,
    encode_image,
    encode_jpeg,
    encode_video,
    load_chest_pixels,
    make_cine,
    make_cine_frames,
    make_dicom,
    make_zip,
)
from tests.servers import build_environment, list_decoder_processes, run_server

SIDE = int(MAX_PIXELS**0.5)
IDLE_BYTES = 600_000_000
IDLE_DECODER_BYTES = 100_000_000  # with the shipped models
DECODER_BYTES = 24 * MAX_PIXELS
CONCURRENCY = 2  # the number of concurrent requests, and of decoders


def compute_memory_budget(admitted_bytes, decoder_count):
    """Return the bytes that the documented formula allows above the idle size."""
    return 3 * admitted_bytes + decoder_count * DECODER_BYTES


def read_peak_memory(client):
    """Return the peak resident bytes of the server and of each decoder, and reset the peaks."""
    peak_bytes = []
    for process in (client.process, *list_decoder_processes(client)):
        directory = Path(f"/proc/{process.pid}")
        peak_bytes.append(1024 * int(re.search(r"VmHWM:\s*(\d+)", (directory / "status").read_text())[1]))
        (directory / "clear_refs").write_text("5")
    return peak_bytes


def make_grayscale(bits=16):
    pixels = cv2.resize(load_chest_pixels(), (SIDE, SIDE), interpolation=cv2.INTER_NEAREST)
    return pixels if bits == 8 else pixels.astype(np.uint16) * 257


def to_colour(pixels, samples=3):
    return np.repeat(pixels[..., None], samples, -1)


@cache
def make_long_cine():
    """Return an uncompressed 640 x 480 colour cine that is close to the file size limit."""
    frames = to_colour(np.array([cv2.resize(frame, (640, 480)) for frame in make_cine_frames()[:20]]))
    return make_cine(np.tile(frames, (50, 1, 1, 1)))


def make_jpeg_cine(size, count):
    encoded = [encode_jpeg(to_colour(cv2.resize(frame, size))) for frame in make_cine_frames()[:20]]
    frames = np.broadcast_to(np.uint8(0), (count, *size[::-1], 3))
    encoded_frames = iter(encoded * count)
    return make_cine(
        frames, syntax=uid.JPEGBaseline8Bit, encode=lambda _: next(encoded_frames), PhotometricInterpretation="YBR_FULL"
    )


def make_large_video():
    with tempfile.TemporaryDirectory() as directory:
        return encode_video(
            np.array([cv2.resize(frame, (3840, 2160)) for frame in make_cine_frames()]), Path(directory, "clip.mp4")
        )


_LOSSY = partial(imagecodecs.jpeg2k_encode, codecformat="j2k", level=50, reversible=False)
_LOSSLESS_JPEG = partial(imagecodecs.jpeg8_encode, lossless=True, bitspersample=16)
CASES = {
    "radiograph, uncompressed": lambda: make_dicom(make_grayscale()),
    "radiograph, deflated": lambda: make_dicom(make_grayscale(), uid.DeflatedExplicitVRLittleEndian),
    "radiograph, lossless JPEG": lambda: make_dicom(make_grayscale(), uid.JPEGLosslessSV1, _LOSSLESS_JPEG),
    "radiograph, JPEG-LS": lambda: make_dicom(make_grayscale(), uid.JPEGLSLossless, imagecodecs.jpegls_encode),
    "radiograph, JPEG XL": lambda: make_dicom(make_grayscale(), JPEG_XL, partial(imagecodecs.jpegxl_encode, effort=1)),
    "radiograph, JPEG 2000": lambda: make_dicom(make_grayscale(), uid.JPEG2000, _LOSSY),
    "radiograph, JPEG 2000 in colour": lambda: make_dicom(to_colour(make_grayscale()), uid.JPEG2000, _LOSSY),
    "radiograph, JPEG-LS in YBR": lambda: make_dicom(
        to_colour(make_grayscale(8)),
        uid.JPEGLSLossless,
        imagecodecs.jpegls_encode,
        PhotometricInterpretation="YBR_FULL",
    ),
    "radiograph, PNG with alpha": lambda: imagecodecs.png_encode(to_colour(make_grayscale(), 4), level=1),
    "radiograph, progressive JPEG": lambda: encode_image(
        to_colour(make_grayscale(8)), "JPEG", progressive=True, subsampling=0
    ),
    "radiograph, TIFF of floats": lambda: encode_image(
        make_grayscale().astype(np.float32), "TIFF", compression="tiff_deflate"
    ),
    "cine, uncompressed": make_long_cine,
    "cine, the most frames": lambda: make_jpeg_cine((320, 240), MAX_FRAMES),
    "cine, the largest frames": lambda: make_jpeg_cine((SIDE, SIDE), 20),
    "cine, 4K video": make_large_video,
    "zip of radiographs": lambda: make_zip({str(index): make_dicom(make_grayscale()) for index in range(4)}),
    "zip of a cine": lambda: make_zip({"cine": make_long_cine()}),
}


def main(name_filter=""):
    print(f"{CONCURRENCY} requests at once, in MB. The peak is summed over processes, above the idle size.")
    print(f"{'':<34}{'admitted':>9}{'idle':>7}{'peak':>7}{'allowed':>9}{'server':>8}{'a decoder':>11}  status")
    violation_count = 0
    for name, make in ((name, make) for name, make in CASES.items() if name_filter in name):
        body = make()
        with (
            run_server(env=build_environment(decoders=CONCURRENCY, decoding_timeout_s=300)) as client,
            ThreadPoolExecutor() as pool,
        ):
            send = partial(post, client.base_url.port)
            list(pool.map(send, [encode_image(load_chest_pixels())] * CONCURRENCY))
            read_peak_memory(client)
            idle = read_peak_memory(client)
            statuses = {status for status, _ in pool.map(send, [body] * CONCURRENCY)}
            growth = np.subtract(read_peak_memory(client), idle)
            server, *decoder_growth = growth
        admitted = CONCURRENCY * len(body)
        violation_count += sum(growth) > compute_memory_budget(admitted, CONCURRENCY)
        columns = zip(
            (
                admitted,
                sum(idle),
                sum(growth),
                compute_memory_budget(admitted, CONCURRENCY),
                server,
                max(decoder_growth),
            ),
            (9, 7, 7, 9, 8, 11),
            strict=True,
        )
        print(
            f"{name:<34}", *(f"{size / 1e6:{width}.0f}" for size, width in columns), "  ", *statuses, sep="", flush=True
        )
    return bool(violation_count)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
