"""Trains the shipped chest model from the bundle START with the `distil` recipe. A repeated command resumes.

python scripts/train_chest_model.py DATA START OUT [options of `demur-train chest`]
"""

import subprocess
import sys
from pathlib import Path

import pandas as pd

FINDINGS = ("cardiomegaly", "edema", "consolidation", "atelectasis", "pleural_effusion", "lung_opacity")
CHILD_COUNT = 300
LICENCE = "For research and education only, under the terms of the credited data"
CREDITS = (
    "Images and training labels: NIH Clinical Center, ChestX-ray14 (Wang et al., CVPR 2017), "
    "https://nihcc.app.box.com/v/ChestXray-NIHCC",
    "Training labels for opacity and abnormal: RSNA Pneumonia Detection Challenge (Shih et al., Radiology: AI 2019)",
    "Further training labels: Majkowska et al., Radiology 2020 (Google); for research and education only",
    "Calibration labels: radiologists of Nabulsi et al., Scientific Reports 2021, and Majkowska et al., "
    "Radiology 2020 (Google); for research and education only",
    "Thresholds: Indiana University, through Open-i (Demner-Fushman et al., JAMIA 2016), CC BY-NC-ND 4.0",
    "Screening, children: Kermany, Zhang and Goldbaum, doi:10.17632/rscbjbr9sj.2, CC BY 4.0",
    "Screening, lateral chests: Radiopaedia and Eurorad cases collected by Cohen et al., CC BY-NC-SA",
    "Screening, limbs and spines: Roboflow Universe data sets, CC BY 4.0 as their uploaders declare",
    "Screening, CT and MR slices: VQA-RAD (Lau et al., Scientific Data 2018), CC0",
    "Starting weights: timm densenet121.ra_in1k (ImageNet-1k); of a teacher, timm convnext_tiny.fb_in22k_ft_in1k "
    "(ImageNet-22k)",
)


def link_children(data: Path, directory: Path) -> Path:
    """Link one radiograph each of `CHILD_COUNT` children into `directory`, except those in `other-hospitals`."""
    table = pd.read_csv(data / "paediatric-3class/labels.csv")
    is_held_out = table["file"].isin(f"images/{path.name}" for path in (data / "other-hospitals/children").iterdir())
    candidates = table[~table["patient_id"].isin(table["patient_id"][is_held_out])].drop_duplicates("patient_id")
    directory.mkdir(parents=True, exist_ok=True)
    for file in candidates["file"].sample(CHILD_COUNT, random_state=0):
        link = directory / Path(file).name
        if not link.exists():
            link.symlink_to((data / "paediatric-3class" / file).resolve())
    return directory


def run_demur_train(*arguments: object) -> None:
    subprocess.run([Path(sys.executable).with_name("demur-train"), *map(str, arguments)], check=True)


def main(data: Path, initial_bundle: Path, output_directory: Path, options: list[str]) -> None:
    """Train and calibrate. The work directory is `chest.work`, in the current directory."""
    work_directory = Path("chest.work")
    trained_bundle = work_directory / "trained"
    radiologists = data / "nih-radiologists/all-findings.csv"
    run_demur_train(
        *("chest", data / "nih", "--recipe", "distil", "--init", initial_bundle, "--blank", "ignore"),
        *("--trained-on", "NIH ChestX-ray14 subset", "--licence", LICENCE),
        *(f"--finding={name}" for name in FINDINGS),
        *(f"--credit={credit}" for credit in CREDITS),
        *("--negatives", data / "not-frontal-chest", "--children", link_children(data, work_directory / "children")),
        *("--calibrate-on", radiologists, "--work", work_directory / "run", "--out", trained_bundle, "--overwrite"),
        *options,
    )
    run_demur_train(
        *("calibrate", trained_bundle, radiologists, "--also", data / "indiana", "--blank", "ignore"),
        "--from-scratch",
        *("--precision-data", data / "nih", "--out", output_directory, "--overwrite"),
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4:])
