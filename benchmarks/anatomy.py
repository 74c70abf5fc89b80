"""Measures the anatomy network and the rules that use it, and prints the tables of docs/anatomy.md.

python -m benchmarks.anatomy --masks DIR --nih-radiologists DIR --indiana DIR --boxes boxes.csv [--sample N]
"""

import argparse
import itertools
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.metrics import roc_auc_score

from benchmarks.timing import time_interleaved
from demur import Predictor
from demur.imaging.reader import read_image
from demur.inference.job import Job
from demur.labels.vocabulary import normalise_name
from demur.schemas.model_card import get_auxiliary_file
from demur.schemas.options import DEFAULT_TAU, PredictOptions
from demur.tasks.chest.anatomy import ANATOMY, Anatomy
from demur.tasks.chest.decision import compute_verdicts
from demur_training.anatomy.data import read_anatomy_data
from demur_training.anatomy.metrics import evaluate_network
from tests.samples import encode_image, load_chest_pixels

COVERED_FRACTION = 0.2  # of the lungs' height
CUT_FRACTION = 0.2  # of the image's width
SIDE_BY_SIDE_PAIRS = 20
MIN_SPANNING_EXTENT = 0.1  # of the image's width, on each side of its centre


class ScoredImage:
    """One image's scores, with its verdicts."""

    def __init__(self, task, pixels, view="PA"):
        self.pixels = pixels
        self.card = task.card
        image = read_image(encode_image(pixels, compress_level=0), *task.preprocessings)
        self.header = replace(image.header, view=view)
        self.scores = task.infer_image("", image, PredictOptions(), Job())
        self.verdicts = compute_verdicts(self.card, self.scores, self.header, DEFAULT_TAU)

    def has_negative(self, finding):
        return self.verdicts.findings[finding].decision == "negative"

    def has_withheld_negative(self):
        """Return whether a finding would be negative without the anatomy network's hidden parts."""
        scores = replace(self.scores, anatomy=replace(self.scores.anatomy, hidden_detail=None))
        findings = compute_verdicts(self.card, scores, self.header, DEFAULT_TAU).findings
        return any(verdict.decision == "negative" and not self.has_negative(name) for name, verdict in findings.items())

    def get_side(self, finding):
        """Return "not positive", or the side of the positive `finding`, which may be None."""
        answer = self.verdicts.flags.get(finding) or self.verdicts.findings.get(finding)
        return answer.location.side if answer and answer.location else "not positive"


def read_file(task, path, view="PA"):
    return ScoredImage(task, np.asarray(Image.open(path).convert("L")), view)


def read_labels(directory):
    table = pd.read_csv(directory / "labels.csv").rename(columns=normalise_name)
    return table[table["view"] != "lateral"].assign(file=lambda rows: rows["file"].map(directory.joinpath))


def sample_rows(table, count):
    return table.sample(min(count or len(table), len(table)), random_state=0)


def format_fraction(flags):
    flags = list(flags)
    return f"{sum(flags)}/{len(flags)} ({sum(flags) / max(len(flags), 1):.1%})"


def print_table(title, columns):
    """Print `columns`, each a dictionary from row name to text, as a Markdown table."""
    print(f"\n| {title} | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for row in next(iter(columns.values())):
        print(f"| {row} | {' | '.join(column[row] for column in columns.values())} |", flush=True)


def make_partial_views(scored, index):
    """Return the image with a side cut, and with a base or an apex covered. `index` varies the side and the grey."""
    pixels = scored.pixels
    height, width = pixels.shape
    thorax = scored.scores.anatomy.thorax
    margin = COVERED_FRACTION * (thorax.bottom - thorax.top)
    half = slice(width // 2) if index % 2 else slice(width // 2, None)
    cut = int(CUT_FRACTION * width)
    views = {f"{CUT_FRACTION:.0%} cut from a side": pixels[:, cut:] if index % 2 else pixels[:, :-cut]}
    covered_rows = {
        "a base covered": slice(int(height * (thorax.bottom - margin)), None),
        "an apex covered": slice(int(height * (thorax.top + margin))),
    }
    for name, rows in covered_rows.items():
        views[name] = pixels.copy()
        views[name][rows, half] = (0, 0, 255)[index % 3]
    return views


def measure_hospital(task, directory, sample_count, partial_count):
    """Return one column of the table of hospitals."""
    table = sample_rows(read_labels(directory), sample_count)
    images = [read_file(task, path) for path in table["file"]]
    ratios = np.array([scored.scores.anatomy.ratio for scored in images], float)
    is_known = ~np.isnan(ratios) & table["cardiomegaly"].notna().to_numpy()
    auc = roc_auc_score(table["cardiomegaly"][is_known], ratios[is_known])
    column = {
        "Ratio given": format_fraction(~np.isnan(ratios)),
        "Its AUC for cardiomegaly": f"{auc:.3f}",
        "Unaltered images losing a negative": format_fraction(scored.has_withheld_negative() for scored in images),
    }

    negatives = [scored for scored in images if scored.has_negative("pleural_effusion")]
    remaining = {}
    for index, scored in enumerate([item for item in negatives if item.scores.anatomy.thorax][:partial_count]):
        for name, pixels in make_partial_views(scored, index).items():
            remaining.setdefault(name, []).append(ScoredImage(task, pixels).has_negative("pleural_effusion"))
    for name, flags in remaining.items():
        column[f"Effusion still negative with {name}"] = format_fraction(flags)

    pairs = list(itertools.batched(images[: 2 * SIDE_BY_SIDE_PAIRS], 2, strict=False))
    joined = (np.hstack([np.array(Image.fromarray(item.pixels).resize((512, 512))) for item in pair]) for pair in pairs)
    is_judged = (ScoredImage(task, pixels).scores.screening.rejection_reason is None for pixels in joined)
    column["Images of two chests answered"] = format_fraction(is_judged)
    column["Mean colour on all-negative images"] = f"{measure_colour(images):.1%}"
    return column


def measure_colour(images):
    """Return the mean position on the colour scale, from 0 to 1, in the heat maps of all-negative images."""
    intensities = []
    for scored in images:
        if all(map(scored.has_negative, scored.verdicts.findings)):
            verdicts = compute_verdicts(scored.card, scored.scores, scored.header, DEFAULT_TAU, heat_maps=True)
            for heat_map in (verdict.heat_map for verdict in verdicts.findings.values()):
                steps = np.linspace(0, 1, len(heat_map.scale))
                intensities.append(np.interp(heat_map.values, heat_map.scale, steps).mean())
    return np.mean(intensities) if intensities else np.nan


def summarise_sides(cases):
    """Return one column of the table of sides. `cases` has the columns `actual`, `expected` and `is_one_sided`."""
    positives = cases[cases["actual"] != "not positive"]
    located = positives.dropna(subset="actual")
    pairs = zip(located["actual"], located["expected"], strict=True)
    return {
        "Positives with a side": format_fraction(positives["actual"].notna()),
        "Opposite": format_fraction({*pair} == {"left", "right"} for pair in pairs),
        "`bilateral` for a one-sided label": format_fraction(
            (located["actual"] == "bilateral") & located["is_one_sided"]
        ),
    }


def measure_effusion_sides(task, directory):
    table = read_labels(directory).dropna(subset="effusion_side")
    cases = table.assign(
        actual=[read_file(task, path).get_side("pleural_effusion") for path in table["file"]],
        expected=table["effusion_side"],
        is_one_sided=table["effusion_side"] != "bilateral",
    )
    return {"Indiana effusions": summarise_sides(cases)}


def measure_box_sides(task, path):
    """A box's side is that of its centre. The rules were chosen on the patients with an even ID."""
    boxes = pd.read_csv(path).assign(finding=lambda rows: rows["finding"].map(normalise_name))
    boxes = boxes[boxes["finding"].isin(set(task.card.calibration.rules) - {"cardiomegaly"})]
    boxes["side"] = np.where(boxes["x"] + boxes["width"] / 2 < 0.5, "right", "left")
    boxes["spans_lungs"] = np.minimum(0.5 - boxes["x"], boxes["x"] + boxes["width"] - 0.5) > MIN_SPANNING_EXTENT
    rows = []
    for file, file_boxes in boxes.groupby("file"):
        scored = read_file(task, path.parent / file, None)
        for finding, group in file_boxes.groupby("finding"):
            expected = group["side"].iloc[0] if group["side"].nunique() == 1 else "bilateral"
            is_one_sided = expected != "bilateral" and not group["spans_lungs"].any()
            rows.append((int(Path(file).stem.split("_")[0]), scored.get_side(finding), expected, is_one_sided))
    cases = pd.DataFrame(rows, columns=["patient_id", "actual", "expected", "is_one_sided"])
    return {
        "NIH boxes, odd patient IDs": summarise_sides(cases[cases["patient_id"] % 2 == 1]),
        "All NIH boxes": summarise_sides(cases),
    }


def measure_time(task):
    """Time a radiograph's inference and verdicts with and without the anatomy network."""
    image = read_image(encode_image(load_chest_pixels()), *task.preprocessings)

    def read_radiograph():
        scores = task.infer_image("", image, PredictOptions(), Job())
        compute_verdicts(task.card, scores, image.header, DEFAULT_TAU)

    def read_without_anatomy():
        with patch.object(task, "infer_anatomy", lambda *_: Anatomy()):
            read_radiograph()

    medians = time_interleaved({"with": read_radiograph, "without": read_without_anatomy}, rounds=5, calls=10)
    start = time.process_time()
    for _ in range(50):
        task.infer_anatomy(image, Job())
    cpu_ms = 1000 * (time.process_time() - start) / 50
    print(
        f"\nAnatomy adds {1000 * (medians['with'] - medians['without']):.1f} ms, and takes {cpu_ms:.1f} ms of CPU time"
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.anatomy", description=__doc__.splitlines()[0])
    parser.add_argument("--bundle", default="chest", help="a chest bundle with its own anatomy network")
    parser.add_argument("--masks", type=Path, help="the data of `demur-train anatomy`")
    parser.add_argument("--nih-radiologists", type=Path, help="a directory with labels.csv")
    parser.add_argument("--indiana", type=Path, help="a directory with labels.csv, which has effusion_side")
    parser.add_argument("--boxes", type=Path, help="NIH's boxes.csv")
    parser.add_argument("--sample", type=int, help="whole images from each hospital; by default, all")
    parser.add_argument("--partial", type=int, default=60, help="images from each hospital to cut and cover")
    parser.add_argument("--time", action="store_true", help="also time the anatomy network, on an idle machine")
    arguments = parser.parse_args()
    with Predictor(arguments.bundle, "cpu") as predictor:
        (task,) = predictor.tasks
        if arguments.time:
            measure_time(task)
        if arguments.masks:
            model = task.bundle.files[get_auxiliary_file(ANATOMY)]
            metrics = evaluate_network(model, read_anatomy_data(arguments.masks).test)
            print(
                f"On {metrics['images']} held-out JSRT images, Dice is {metrics['lung_dice']:.3f} for lungs and "
                f"{metrics['heart_dice']:.3f} for the heart; the ratio's mean absolute error is "
                f"{metrics['ratio_error']:.3f}."
            )
        directories = {"NIH radiologists": arguments.nih_radiologists, "Indiana": arguments.indiana}
        hospitals = {
            name: measure_hospital(task, directory, arguments.sample, arguments.partial)
            for name, directory in directories.items()
            if directory
        }
        if hospitals:
            print_table("Measure", hospitals)
        sides = measure_effusion_sides(task, arguments.indiana) if arguments.indiana else {}
        sides |= measure_box_sides(task, arguments.boxes) if arguments.boxes else {}
        if sides:
            print_table("Sides", sides)


if __name__ == "__main__":
    main()
