"""`demur-train echo`: trains on graded clips or stills, and writes a calibrated bundle with its report."""

from contextlib import closing

import numpy as np
from rich.console import Console

from demur.bundles.loading import MODEL_FILE
from demur.inference.engine import Device, Engine
from demur.inference.factory import open_engine
from demur.schemas.model_card import EchoCard, EchoNetworkSpec
from demur.schemas.screening import LinearHead
from demur_training.bundles.auxiliary import ViewClassifier
from demur_training.bundles.checkpoints import ModelCheckpoint, write_trained_bundle
from demur_training.bundles.writer import check_destination
from demur_training.echo.clips import ClipDataset
from demur_training.echo.label_review import REVIEW_FILE, write_review
from demur_training.echo.plan import plan_training
from demur_training.echo.recipes import EchoRecipe, TrainingMethod
from demur_training.echo.report import ScoredEchoSet
from demur_training.echo.rounds import METHOD_STEPS, EchoTraining
from demur_training.echo.tables import EchoTableOptions
from demur_training.echo.task import EchoTrainingTask
from demur_training.engine.config import TrainingConfig
from demur_training.engine.onnx_export import to_onnx
from demur_training.engine.steps import find_metrics_files
from demur_training.engine.trainer import is_first_process
from demur_training.evaluation.learning_curves import add_learning_curves
from demur_training.evaluation.report import EvaluationReport
from demur_training.guard import fit_guard
from demur_training.workflow import WorkflowOptions, finish_training, open_temporary_task

_MAX_GUARD_CLIPS = 300
_MIN_OTHER_VIEW_CLIPS = 10
_MAX_OTHER_VIEW_ACCEPTANCE = 0.1


def train_echo(
    run: TrainingConfig,
    recipe: EchoRecipe,
    method: TrainingMethod,
    columns: EchoTableOptions,
    view_classifier: ViewClassifier | None = None,
) -> EvaluationReport | None:
    """Train, write the bundle and return its report. Every process but the first returns None.

    The bundle carries `view_classifier`, or else the initial model's.
    """
    check_destination(run.output_directory, run.overwrite)
    run_plan = plan_training(run, recipe, columns)
    view_classifier = view_classifier or run_plan.view_classifier
    training = run_plan.training
    shape = recipe.preprocessing
    result = training.run_method(method)
    network = result.network
    if not is_first_process():
        return None
    if result.pseudo_labels is not None:
        write_review(run.work_directory / REVIEW_FILE, training.train, result.pseudo_labels.double().numpy())
        Console(stderr=True).out(f"Pseudo-labels, hardest first: {run.work_directory / REVIEW_FILE}")

    model = to_onnx(network, shape.input_shape)
    with closing(open_engine(model, shape.input_shape, Device.AUTO)) as engine:
        outputs = engine.output_shapes
        guard = _fit_clip_guard(training, engine)
    card = EchoCard(
        name=f"{method}-{recipe.backbone}".replace("_", "-"),
        network=EchoNetworkSpec(
            labels=list(columns.classes),
            outputs=outputs,
            architecture=dict(network.arguments),
            preparation=shape,
            guard=guard,
            simulated=run_plan.simulated,
            knows_views=training.has_other_views,
            min_age_years=run_plan.min_age_years,
        ),
        provenance=run.build_provenance(training.train.name, recipe),
    )
    if training.has_other_views:
        with open_temporary_task(EchoTrainingTask().get_scoring_card(card), {MODEL_FILE: model}, []) as task:
            failure = _check_view_output(EchoTrainingTask().score_dataset(task, training.validation, WorkflowOptions()))
        if failure:
            remedy = "callers will have to declare views=parasternal"
            if view_classifier:
                remedy = "the view classifier alone will select clips"
            Console(stderr=True).out(f"{failure}, so {remedy}.")
            card = card.replace_fields(network=card.network.replace_fields(knows_views=False))
    auxiliary_files = view_classifier.files if view_classifier else {}
    card = view_classifier.add_to_card(card) if view_classifier else card
    test = run_plan.test.select_rows(np.full(len(run_plan.test), run_plan.test.graded.any()))
    calibrated_card, report = finish_training(
        EchoTrainingTask(),
        card,
        {MODEL_FILE: model, **auxiliary_files},
        (training.train, training.validation, test),
        WorkflowOptions(),
    )
    report = add_learning_curves(report, find_metrics_files(METHOD_STEPS[method], run.work_directory))
    write_trained_bundle(
        run,
        ModelCheckpoint(calibrated_card, network.state_dict(), run_plan.fingerprints, auxiliary_files),
        model,
        report,
    )
    return report


def _fit_clip_guard(training: EchoTraining, engine: Engine) -> LinearHead:
    graded = training.train.select_rows(training.train.graded)
    clips = ClipDataset(graded, training.recipe.preprocessing)
    # A small data set is repeated, so that the guard is fitted on enough synthetic clips.
    rows = np.resize(np.argsort(graded.rows["fingerprint"].to_numpy()), min(_MAX_GUARD_CLIPS, 4 * len(graded)))
    images = (clips[row][0][0] for row in rows.tolist())
    return fit_guard(images, lambda pixels: engine.run(pixels)["features"], training.seed)


def _check_view_output(validation: ScoredEchoSet) -> str | None:
    """Return why the validation clips do not show that the network excludes other views, or None if they do."""
    is_accepted = validation.used[validation.data.rows["parasternal"] == 0]
    if len(is_accepted) < _MIN_OTHER_VIEW_CLIPS:
        return f"Validation has {len(is_accepted)} clips of other views, but the check requires {_MIN_OTHER_VIEW_CLIPS}"
    if is_accepted.mean() > _MAX_OTHER_VIEW_ACCEPTANCE:
        return f"The model accepts {is_accepted.sum()} of {len(is_accepted)} validation clips of other views"
    return None
