"""Loads and validates all inputs of an echo training run before training starts."""

from dataclasses import asdict, dataclass, replace

import numpy as np

from demur.errors import DataError
from demur.schemas.model_card import ADULT_AGE_YEARS
from demur.tasks.echo.task import get_patient_age_years
from demur_training.bundles.auxiliary import ViewClassifier
from demur_training.bundles.fingerprints import DatasetFingerprints
from demur_training.bundles.work_directory import compute_digest, reserve_work_directory
from demur_training.datasets.splits import TEST, TRAIN, VALIDATION, assign_holdout_split
from demur_training.echo.clips import validate_dataset
from demur_training.echo.initial_model import load_initial_model
from demur_training.echo.recipes import EchoRecipe
from demur_training.echo.rounds import EchoTraining
from demur_training.echo.tables import EchoSet, EchoTableOptions, read_echo_set
from demur_training.echo.task import EchoTrainingTask
from demur_training.engine.config import TrainingConfig

_MIN_AGE_QUANTILE = 0.05


@dataclass(frozen=True)
class EchoTrainingPlan:
    training: EchoTraining
    test: EchoSet
    fingerprints: DatasetFingerprints
    simulated: bool
    min_age_years: int
    view_classifier: ViewClassifier | None  # that of the initial model


def plan_training(
    run: TrainingConfig, recipe: EchoRecipe, columns: EchoTableOptions, test_fraction: float = 0
) -> EchoTrainingPlan:
    """Validate and split the data, and claim the work directory.

    If the table declares no test split, the requested fraction of the patients is held out as one.
    """
    data = read_echo_set(run.data, columns)
    initial_model = load_initial_model(run.init, recipe)
    data = validate_dataset(data, recipe.preprocessing)
    rows = assign_holdout_split(data.rows, test_fraction, TEST) if test_fraction else data.rows
    data = replace(data, rows=assign_holdout_split(rows, recipe.validation_share))
    train, validation, test = (data.select_split(name) for name in (TRAIN, VALIDATION, TEST))
    EchoTrainingTask().require_minimum_size(validation)
    training_grades = set(train.rows.loc[train.graded, "grade"])
    if missing := [name for grade, name in enumerate(data.classes) if grade not in training_grades]:
        raise DataError(
            f"No parasternal training clip of {data.name} is labelled {' or '.join(missing)}. "
            "Add some, or name the classes that it has with --class."
        )
    fitted = DatasetFingerprints.from_splits(
        train.rows, [validation.rows], test.rows, initial_model.fingerprints if initial_model else None
    )
    ordered_rows = np.concatenate([part.rows[["fingerprint", "grade", "parasternal"]] for part in (train, validation)])
    run_settings = {
        "recipe": asdict(recipe),
        "classes": data.classes,
        "data": compute_digest(np.unique(validation.rows["fingerprint"]), ordered_rows),
    }
    reserve_work_directory(
        run.work_directory,
        {**run_settings, "seed": run.seed, "init": initial_model.compute_digest() if initial_model else None},
    )
    training = EchoTraining(recipe, train, validation, initial_model, run.work_directory, run.seed, run.hardware)
    return EchoTrainingPlan(
        training,
        test,
        fitted,
        simulated=bool(data.rows["simulated"].any()),
        min_age_years=compute_min_age_years(train),
        view_classifier=initial_model.view_classifier if initial_model else None,
    )


def compute_min_age_years(train: EchoSet) -> int:
    """Return the age from which a model trained on `train` grades patients, at most `ADULT_AGE_YEARS`.

    It is a low quantile of the patients' ages, so that a few children among adults do not admit all children.
    A patient of unknown age counts as an adult.
    """
    ages = train.rows["header"].map(get_patient_age_years).astype(float).fillna(ADULT_AGE_YEARS)
    patient_ages = ages.groupby(train.rows["patient"]).min()
    return min(ADULT_AGE_YEARS, int(patient_ages.quantile(_MIN_AGE_QUANTILE, interpolation="higher")))
