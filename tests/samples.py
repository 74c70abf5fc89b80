"""Builds the input files for tests."""

import io
import struct
import zipfile
from functools import cache
from importlib.resources import files

import cv2
import imagecodecs
import numpy as np
import openpyxl
import pydicom
from PIL import Image
from pydicom import Dataset, FileMetaDataset, encaps, uid

from demur.bundles.loading import load_bundle
from demur_training.echo.simulator.anatomy import Valve
from demur_training.echo.simulator.scanner import render_scan
from demur_training.echo.simulator.studies import encode_dicom, simulate_clip

FINDINGS = list(load_bundle("chest").card.network.findings)
JPEG_XL = uid.UID("1.2.840.10008.1.2.4.110")
_PLACEHOLDER_SYNTAX = uid.UID("1.2.3.4.5.6.7.8.9.10.110")  # pydicom writes a private syntax, but not JPEG XL


def read_public_file(name):
    """Return the bytes of a file in the pydicom-data package."""
    return files("data_store").joinpath(f"data/{name}").read_bytes()


@cache
def load_chest_pixels():
    """Return a real radiograph's display values: (500, 470) in 8 bits."""
    stored = pydicom.dcmread(io.BytesIO(read_public_file("RG1_UNCI.dcm"))).pixel_array
    displayed = 255 - (stored / 30_000).clip(0, 1) * 255
    return cv2.resize(displayed, (470, 500), interpolation=cv2.INTER_AREA).round().astype(np.uint8)


def encode_image(pixels, image_format="PNG", **options):
    stream = io.BytesIO()
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(np.ascontiguousarray(pixels))
    image.save(stream, image_format, **options)
    return stream.getvalue()


def make_sequence_item(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return dataset


def make_dicom(pixels, syntax=uid.ExplicitVRLittleEndian, encode=None, frames=None, **tags):
    """Return a DICOM chest radiograph, with `tags` overriding the defaults. `encode` compresses one frame."""
    first_frame = pixels[0] if frames else pixels
    bits = tags.pop("BitsStored", 8 * pixels.itemsize)
    dataset = make_sequence_item(
        SOPClassUID=uid.ComputedRadiographyImageStorage,
        SOPInstanceUID=uid.generate_uid(),
        Modality="CR",
        Rows=first_frame.shape[0],
        Columns=first_frame.shape[1],
        SamplesPerPixel=3 if first_frame.ndim == 3 else 1,
        PhotometricInterpretation="RGB" if first_frame.ndim == 3 else "MONOCHROME2",
        BitsAllocated=8 * pixels.itemsize,
        BitsStored=bits,
        HighBit=bits - 1,
        PixelRepresentation=int(pixels.dtype.kind == "i"),
        **({"PlanarConfiguration": 0} if first_frame.ndim == 3 else {}),
        **({"NumberOfFrames": frames} if frames else {}),
    )
    dataset.update(tags)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = _PLACEHOLDER_SYNTAX if syntax == JPEG_XL else syntax
    if encode:
        dataset.add_new(
            "PixelData", "OB", encaps.encapsulate([bytes(encode(frame)) for frame in (pixels if frames else [pixels])])
        )
    else:
        byte_order = ">" if syntax == uid.ExplicitVRBigEndian else "<"
        dataset.add_new(
            "PixelData",
            "OB" if pixels.itemsize == 1 else "OW",
            pixels.astype(pixels.dtype.newbyteorder(byte_order)).tobytes(),
        )
    stream = io.BytesIO()
    encoding = {"implicit_vr": False, "little_endian": True} if encode else {}
    dataset.save_as(stream, enforce_file_format=True, **encoding)
    return stream.getvalue().replace(_PLACEHOLDER_SYNTAX.encode(), JPEG_XL.encode() + b"\0")


def encode_jpeg(frame):
    return imagecodecs.jpeg8_encode(frame, level=97)


def encode_jpeg_2000(frame, **options):
    """Encode `frame` as JPEG 2000, losslessly unless `options` override that."""
    return imagecodecs.jpeg2k_encode(frame, **{"codecformat": "j2k"} | options)


def encode_rle(frame, padding=b""):
    """Encode a frame as DICOM RLE (PS3.5 Annex G), with the bytes `padding` after the pixels of each segment."""
    planes = np.ascontiguousarray(frame, frame.dtype.newbyteorder(">")).view(np.uint8).reshape(*frame.shape[:2], -1)
    segments = []
    for plane in np.moveaxis(planes, 2, 0):
        lines = [*(row.tobytes() for row in plane), padding]
        segment = b"".join(imagecodecs.packbits_encode(line) for line in lines if line)
        segments.append(segment + bytes(len(segment) % 2))
    offsets = np.cumsum([64, *map(len, segments[:-1])]).tolist()
    return struct.pack("<16I", len(segments), *offsets, *[0] * (15 - len(segments))) + b"".join(segments)


def encode_unmarked_jpeg(rgb, subsampling="420"):
    """Encode `rgb` as a YCbCr JPEG without the JFIF segment that declares the colour space."""
    data = imagecodecs.jpeg8_encode(rgb, level=97, subsampling=subsampling)
    return data[:2] + data[4 + int.from_bytes(data[4:6]) :]


@cache
def make_cine_frames(heart_rate=75, frames=45):
    """Return simulated scanner frames as (frames, rows, columns), at 25 frames a second."""
    return render_scan("PLAX", Valve(0), np.arange(frames) * 40.0, 60_000 / heart_rate, np.random.default_rng(5))


def make_cine(frames, **tags):
    """Return `frames` as an ultrasound DICOM file without the simulator's Manufacturer tag."""
    default_tags = {"Modality": "US", "SOPClassUID": uid.UltrasoundMultiFrameImageStorage, "FrameTime": 40}
    return make_dicom(frames, frames=len(frames), **default_tags | tags)


def make_simulated_clip(view="PLAX", severity=0.0, patient="one", seed=0, **tags):
    clip = simulate_clip(view, Valve(severity), 70, patient, np.random.default_rng(seed))
    clip.update(tags)
    return encode_dicom(clip)


def encode_video(frames, path, codec="mp4v", rate=25):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), rate, frames.shape[2:0:-1])
    assert writer.isOpened()
    for frame in frames:
        writer.write(cv2.cvtColor(frame, cv2.COLOR_GRAY2BGR))
    writer.release()
    return path.read_bytes()


def convert_video_to_dicom(path, skipped_frames=0, **tags):
    """Return up to 64 frames of the video at `path`, after `skipped_frames`, as a JPEG cine."""
    capture = cv2.VideoCapture(str(path))
    frames = [
        frame[..., ::-1].copy()
        for has_frame, frame in (capture.read() for _ in range(skipped_frames + 64))
        if has_frame
    ]
    tags |= {"FrameTime": round(1000 / capture.get(cv2.CAP_PROP_FPS), 3), "PhotometricInterpretation": "YBR_FULL_422"}
    capture.release()
    return make_cine(np.stack(frames[skipped_frames:]), syntax=uid.JPEGBaseline8Bit, encode=encode_jpeg, **tags)


def make_zip(members):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return stream.getvalue()


def make_workbook(*worksheets, merged=(), cells=()):
    book = openpyxl.Workbook()
    stream = io.BytesIO()
    for rows in worksheets:
        worksheet = book.create_sheet()
        for row in rows:
            worksheet.append(row)
    for cell_reference in merged:
        worksheet.merge_cells(cell_reference)
    for cell_reference, value in cells:
        worksheet[cell_reference] = value
    book.save(stream)
    return stream.getvalue()
