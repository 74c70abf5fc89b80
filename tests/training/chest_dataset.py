"""A chest data set that a network learns in seconds."""

import cv2
import numpy as np
import pandas as pd

from tests.samples import encode_image, load_chest_pixels


def make_spot_radiograph(rng, spot):
    """Return a PNG of a real chest with both lungs in view, and with a soft opacity in one lung if `spot`.

    Random shifts and shading make each image a different one to the perceptual hash.
    """
    image = load_chest_pixels() / 2
    if spot:
        # No brighter than the mediastinum, like a consolidation. Screening rejects a brighter one.
        opacity = cv2.GaussianBlur(cv2.circle(np.zeros_like(image), (140, 150), 80, 0.9, -1), (0, 0), 10)
        image += opacity * (110 - image).clip(0)
    top, left = rng.integers(12, size=2)
    image = np.pad(image, ((top, 12 - top), (left, 12 - left)), mode="reflect")
    shading = cv2.resize(rng.normal(0, 3, (16, 16)), image.shape[::-1], interpolation=cv2.INTER_CUBIC)
    return encode_image((image + shading + rng.integers(8, size=image.shape)).clip(0, 255).astype(np.uint8))


def write_chest_dataset(directory, count, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"file": [f"{row}.png" for row in range(count)], "patient_id": range(count), "sex": "F"})
    table["Spot"] = np.arange(count) % 2
    table["Edema"] = rng.integers(-1, 2, count)
    for file, spot in zip(table["file"], table["Spot"], strict=True):
        (directory / file).write_bytes(make_spot_radiograph(rng, spot))
    table.to_csv(directory / "labels.csv", index=False)
    return directory
