"""The chest pipeline: training from a label table, export, calibration and /predict."""

import json
import pickle
import re
import shutil

import cv2
import numpy as np
import pandas as pd
import pytest
import torch

from demur import Predictor
from demur.bundles.loading import get_shipped_models_directory, load_bundle
from demur.schemas.screening import REJECTION_REASONS, ImageFault
from demur_training.bundles.checkpoints import load_checkpoint
from demur_training.chest import screening
from demur_training.chest import steps as chest_steps
from demur_training.chest.feature_distillation import TeacherOutputCache
from demur_training.chest.images import read_radiograph, validate_dataset
from demur_training.chest.model.pruning import prune_bottlenecks
from demur_training.chest.recipes import CHEST_RECIPES, RecipeOverrides
from demur_training.chest.tables import read_chest_set
from demur_training.chest.task import ChestTrainingTask
from demur_training.chest.train import plan_run, train_ensemble
from demur_training.engine.config import TrainingConfig
from demur_training.engine.schedule import Hardware
from tests.samples import encode_image, load_chest_pixels
from tests.servers import run_demur_train, run_server
from tests.training.chest_dataset import make_spot_radiograph, write_chest_dataset
from tests.training.tiny_backbone import TINY_BACKBONE, use_tiny_backbone

SHIPPED = get_shipped_models_directory() / "chest"


@pytest.fixture(scope="module", autouse=True)
def tiny_recipes():
    with pytest.MonkeyPatch.context() as patch:
        for name, recipe in CHEST_RECIPES.items():
            patch.setitem(CHEST_RECIPES, name, use_tiny_backbone(recipe))
        yield


@pytest.fixture(scope="module")
def training_data(tmp_path_factory):
    return write_chest_dataset(tmp_path_factory.mktemp("train"), 60, seed=0)


@pytest.fixture(scope="module")
def site_data(tmp_path_factory):
    return write_chest_dataset(tmp_path_factory.mktemp("site"), 30, seed=1)


@pytest.fixture(scope="module")
def command(training_data, site_data, tmp_path_factory):
    out = tmp_path_factory.mktemp("models") / "spots"
    options = ("--finding", "Spot", "--size", 64, "--epochs", 8, "--batch-size", 8, "--device", "cpu")
    return ("chest", training_data, "--calibrate-on", site_data, *options, "--out", out)


@pytest.fixture(scope="module")
def bundle(command):
    """The default recipe: a teacher, derived uncertain labels, then the block."""
    run_demur_train(*command)
    return command[-1]


def load_ensemble(path):
    checkpoint = load_checkpoint(path)
    return checkpoint.restore_network(ChestTrainingTask().build_network(checkpoint.card))


def load_network(path):
    return load_ensemble(path).networks[0]


def predict_probabilities(models, image):
    return [
        verdict.probability
        for verdict in Predictor(models, "cpu", f32=True).predict(image).results[0].findings.values()
    ]


def test_a_trained_model_learns_its_finding_and_is_served(bundle):
    rng = np.random.default_rng(2)
    images = [("file", make_spot_radiograph(rng, spot)) for spot in (True, False)]
    with run_server("--models", bundle.parent) as client:
        results = client.post(
            "/predict?tau=1", files=[*images, ("file", encode_image(np.rot90(load_chest_pixels())))]
        ).json()["results"]
    with_spot, without, turned = (result["findings"]["spot"] for result in results)
    assert (with_spot["decision"], without["decision"]) == ("positive", "negative")
    assert with_spot["probability"] > 0.7
    assert without["probability"] < 0.3
    assert turned["reason"] == "outside_domain"


def test_every_fit_logs_its_loss_terms_and_auc_and_the_report_plots_them(bundle):
    _, _, last = (pd.read_csv(path) for path in sorted(bundle.parent.glob("spots.work/**/metrics.csv")))
    terms = ["bce", "dirichlet", "distillation", "offset", "orthogonality", "total"]
    assert sorted(last.filter(like="loss/")) == [f"loss/{term}" for term in terms]
    assert list(last["epoch"]) == list(range(1, 9))
    assert last["validation_auc"].iloc[-1] > 0.9
    assert 'alt="Learning curves"' in (bundle / "report.html").read_text()


def test_an_ensemble_trains_each_member_at_the_requested_learning_rate(training_data, site_data, tmp_path):
    overrides = RecipeOverrides(epochs=1, batch_size=64, learning_rate=0.01, size=64, backbones=(TINY_BACKBONE,) * 2)
    run = TrainingConfig(training_data, tmp_path / "out", tmp_path / "work", hardware=Hardware("cpu"))
    plan = plan_run(run, CHEST_RECIPES["paper"].apply_overrides(overrides), (), site_data)
    first, second = train_ensemble(plan).networks
    assert not torch.equal(first.classifier.weight, second.classifier.weight)
    for network in (first, second):
        # Batch norm's biases start at zero, and Adam's first step has the size of the learning rate.
        assert network.body[-1].bias.abs().max().item() == pytest.approx(0.01, rel=0.01)


def test_a_checkpoint_and_its_bundle_hold_the_same_model(bundle):
    checkpoint = load_checkpoint(bundle.with_name("spots.work") / "checkpoint.pt")
    stored = load_checkpoint(bundle)
    assert checkpoint.card == stored.card.replace_fields(
        provenance=stored.card.provenance.replace_fields(files={}), network=stored.card.network.replace_fields(probe={})
    )
    for name, weight in load_ensemble(bundle).named_parameters():
        torch.testing.assert_close(weight, checkpoint.weights[name], rtol=1e-3, atol=1e-6)
    assert load_network(bundle).block.pyramid.weights[0].abs().max() > 0


def test_a_finished_run_is_not_overwritten_and_its_work_directory_rejects_other_settings(bundle, command):
    assert "--overwrite" in run_demur_train(*command, succeeds=False)
    assert "another recipe." in run_demur_train(*command, "--overwrite", "--lambda-unc", 1, succeeds=False)
    assert "another recipe." in run_demur_train(*command, "--overwrite", "--learning-rate", 0.1, succeeds=False)
    assert "above 0" in run_demur_train(*command, "--learning-rate", 0, succeeds=False)
    assert "another seed." in run_demur_train(*command, "--overwrite", "--seed", 1, succeeds=False)
    assert "not a bundle's" in run_demur_train("export", bundle, "--out", command[1], "--overwrite", succeeds=False)


def test_evaluation_rejects_the_images_that_the_model_was_fitted_on(bundle, training_data, site_data, tmp_path):
    assert "is trained on" in run_demur_train(
        "evaluate", bundle, training_data, "--cross-validate", "--out", tmp_path, succeeds=False
    )
    assert "is trained on" in run_demur_train("calibrate", bundle, training_data, "--out", tmp_path, succeeds=False)
    assert "--cross-validate" in run_demur_train("evaluate", bundle, site_data, "--out", tmp_path, succeeds=False)
    run_demur_train("evaluate", bundle, site_data, "--cross-validate", "--out", tmp_path)
    evaluated, first = (json.loads((directory / "report.json").read_text()) for directory in (tmp_path, bundle))
    assert load_bundle(bundle).version in evaluated["notes"].pop()
    assert "was calibrated on 30 of the patients" in evaluated["notes"].pop(2)
    assert evaluated == first


def test_the_report_matches_the_service_and_escapes_user_text(bundle, tmp_path):
    directory = tmp_path / "<script>"
    directory.mkdir()
    write_chest_dataset(directory, 12, seed=3)
    grey = cv2.imread(str(directory / "0.png"))
    (directory / "0.png").write_bytes(
        encode_image(grey + np.uint8([[[60, 0, 0]], [[0, 0, 60]]]).repeat(len(grey) // 2, 0))
    )
    (directory / "boxes.csv").write_text("file,finding,x,y,width,height\n1.png,Spot,0,0,1,1\n3.png,Spot,0,0,0,0\n")
    run_demur_train("evaluate", bundle, directory, "--boxes", directory / "boxes.csv", "--out", tmp_path)
    page = (tmp_path / "report.html").read_text()
    metrics = json.loads((tmp_path / "report.json").read_text())
    assert "<script>" not in page
    assert [source[:10] for source in re.findall(r'src="([^"]+)', page)] == ["data:image"] * 3
    assert metrics["heat_maps"]["spot"] == {"boxes": 2, "peak_in_box": 0.5, "chance": 0.5}
    assert metrics["groups"]["sex F"]["images"] == 12
    # The service rejects the red and blue image for its colour, so the report must count it as rejected.
    results = Predictor(bundle).predict(*sorted(directory.glob("*.png"))).results
    rejected = [result.findings["spot"].reason == "outside_domain" for result in results]
    assert rejected[0]
    assert metrics["overall"]["outside_domain"]["value"] == pytest.approx(np.mean(rejected), abs=1e-3)


def test_calibration_changes_the_card_and_not_the_network(bundle, site_data, tmp_path):
    printed = run_demur_train("calibrate", bundle, site_data, "--error", 0.01, "--out", tmp_path)
    assert "support no bound" in printed
    assert (tmp_path / "model.onnx").read_bytes() == (bundle / "model.onnx").read_bytes()
    assert Predictor(tmp_path).tasks[0].identity.version != Predictor(bundle).tasks[0].identity.version


def test_a_bundle_is_fine_tuned_without_a_checkpoint_and_remembers_its_images(
    bundle, site_data, training_data, tmp_path
):
    initial_bundle = shutil.copytree(bundle, tmp_path / "start")
    (tmp_path / "new").mkdir()
    options = ("--size", 64, "--epochs", 1, "--no-evidence", "--uncertain", "zero", "--calibrate-on", site_data)
    run_demur_train(
        "chest",
        write_chest_dataset(tmp_path / "new", 16, seed=4),
        "--init",
        initial_bundle,
        *options,
        "--out",
        tmp_path / "tuned",
    )
    verdicts = (
        Predictor(tmp_path / "tuned").predict(make_spot_radiograph(np.random.default_rng(5), True)).results[0].findings
    )
    assert list(verdicts) == ["spot", "edema"]
    assert (verdicts["spot"].probability > 0.5, verdicts["spot"].uncertainty) == (True, None)
    assert "is trained on" in run_demur_train(
        "evaluate", tmp_path / "tuned", training_data, "--out", tmp_path, succeeds=False
    )


@pytest.fixture(scope="module")
def screened_bundle(bundle, site_data, tmp_path_factory):
    """`bundle`, fine-tuned without the block, with a new label and with its own screening heads."""
    directory = tmp_path_factory.mktemp("screened")
    table = pd.read_csv(write_chest_dataset(directory, 60, seed=7) / "labels.csv")
    ages = np.where(table.index < 15, 5, 50)
    views = np.where(table.index % 4 < 2, "PA", "AP")
    table.assign(age=ages, view=views, Bright=table["Spot"]).to_csv(directory / "labels.csv", index=False)
    rng = np.random.default_rng(8)
    negatives = directory / "negatives"
    (negatives / "lateral").mkdir(parents=True)
    command = ("chest", directory, "--no-block", "--size", 64, "--finding", "Spot")
    command += ("--calibrate-on", site_data, "--negatives", negatives, "--out", directory / "screened")
    for index in range(20):
        blobs = cv2.resize(rng.integers(256, size=(3 + index % 2 * 20, 4), dtype=np.uint8), (256, 256))
        (negatives / ("lateral" if index % 2 else "") / f"{index}.png").write_bytes(encode_image(blobs))
    run_demur_train(*command, "--init", bundle, "--epochs", 6, "--batch-size", 10)
    return directory / "screened"


def test_fine_tuning_drops_the_block_learns_a_new_label_and_fits_the_bundles_screening(screened_bundle):
    rng = np.random.default_rng(9)
    with Predictor(screened_bundle) as predictor:
        network = predictor.tasks[0].card.network
        rejected = predictor.predict(encode_image(np.rot90(load_chest_pixels()))).results[0].findings["spot"]
        images = [read_radiograph(make_spot_radiograph(rng, spot), 64).pixels for spot in (True, False)]
        bright, dark = (
            predictor.tasks[0].engine.run(image)["logits"][network.labels.index("bright")] for image in images
        )
    assert not network.architecture["block"]
    assert bright > dark
    assert set(network.screening.faults) == set(ImageFault)
    assert rejected.reason == "outside_domain"


def test_refitted_screening_names_the_fault_of_a_turned_image(screened_bundle, predictor, monkeypatch):
    """The heads are fitted on the shipped network's features, since the tiny backbone's do not separate the faults."""
    monkeypatch.setattr(screening, "_TOTAL_LATERAL_VERSIONS", 20)
    monkeypatch.setattr(screening, "_BEDSIDE_VERSIONS", 0)
    task = predictor.tasks[0]
    size = task.card.network.preparation.size
    images = validate_dataset(read_chest_set(screened_bundle.parent, None, ()))
    sources = screening.ScreeningSources.from_directories(screened_bundle.parent / "negatives", None)
    examples = screening.make_examples(images.select_rows(np.arange(60) < 30), sources, task.engine, size, seed=0)
    features = task.engine.run(read_radiograph(encode_image(np.rot90(load_chest_pixels())), size).pixels)["features"]
    assert screening.fit_screening(examples).screen(features).rejection_reason == REJECTION_REASONS[ImageFault.TURNED]


def test_slim_recovers_the_pruning_error_and_resumes_without_pruning_again(bundle, site_data, tmp_path, monkeypatch):
    table = pd.read_csv(write_chest_dataset(tmp_path, 40, seed=11) / "labels.csv")
    table.assign(Dark=1 - table["Spot"]).to_csv(tmp_path / "labels.csv", index=False)
    command = ("chest", tmp_path, "--recipe", "slim", "--size", 64, "--epochs", 12)
    command += ("--calibrate-on", site_data, "--out", tmp_path / "slim")
    assert "--init" in run_demur_train(*command, succeeds=False)
    assert "labels: spot, edema." in run_demur_train(*command, "--init", bundle, "--finding", "Dark", succeeds=False)
    run_demur_train(*command, "--init", bundle, "--finding", "Spot")

    original, pruned, slim = (load_network(path) for path in (bundle, bundle, tmp_path / "slim"))
    assert (slim.widths, slim.block.channels, slim.classifier.out_features) == ([32, 48, 64, 64], 16, 2)
    assert slim.block.pyramid.weights[0].abs().max() > 0
    stored = pickle.dumps(TeacherOutputCache(next(tmp_path.glob("slim.work/*/member1/outputs.pt"))))  # as for a loader
    assert len(stored) < 1000
    images = pickle.loads(stored).sample_batch(256)
    pruned.block = None
    prune_bottlenecks(pruned, slim.widths, images)
    before, after = (
        (network(images).feature_maps - original(images).feature_maps).square().mean() for network in (pruned, slim)
    )
    assert after < 0.8 * before
    rng = np.random.default_rng(12)
    with_spot, without = (
        predict_probabilities(tmp_path / "slim", make_spot_radiograph(rng, spot))[0] for spot in (True, False)
    )
    assert (with_spot > 0.7, without < 0.3) == (True, True)

    monkeypatch.setattr(chest_steps, "prune_bottlenecks", lambda *_: pytest.fail("The resumed run pruned again."))
    shutil.rmtree(max(tmp_path.glob("slim.work/*-distil-features")))  # as if killed before the last fit
    run_demur_train(*command, "--init", bundle, "--finding", "Spot", "--overwrite")
    torch.testing.assert_close(load_network(tmp_path / "slim").state_dict(), slim.state_dict(), rtol=0, atol=0)


def test_the_paper_recipe_serves_the_papers_rule(training_data, site_data, tmp_path):
    options = ("--recipe", "paper", "--size", 64, "--epochs", 3, "--calibrate-on", site_data)
    run_demur_train("chest", training_data, *options, "--out", tmp_path / "paper")
    card = Predictor(tmp_path / "paper").tasks[0].card
    rules = [
        (rule.weights, rule.negative_below, rule.positive_from, rule.evidence_scale)
        for rule in card.calibration.findings.values()
    ]
    assert rules == [([1, 0], 0.5, 0.5, 1), ([0, 1], 0.5, 0.5, 1)]
    assert (card.network.architecture["block"], card.network.architecture["residual"]) == (True, False)
    slim = ("--recipe", "slim", "--init", tmp_path / "paper", "--out", tmp_path / "slim")
    assert "cannot be pruned" in run_demur_train("chest", training_data, *slim, succeeds=False)


def test_the_shipped_bundle_is_exported_again_with_the_custom_op(tmp_path):
    run_demur_train("export", SHIPPED, "--deform", "custom", "--out", tmp_path)
    assert b"DeformConv3x3" in (tmp_path / "model.onnx").read_bytes()
    image = encode_image(load_chest_pixels())
    assert predict_probabilities(tmp_path, image) == pytest.approx(predict_probabilities(SHIPPED, image), abs=1e-4)


def test_the_shipped_card_matches_an_evaluation_on_the_radiologists_labels(real_data, tmp_path):
    run_demur_train(
        "evaluate", SHIPPED, real_data / "nih-radiologists/all-findings.csv", "--cross-validate", "--out", tmp_path
    )
    measured = json.loads((tmp_path / "report.json").read_text())
    card_metrics = load_bundle(SHIPPED).card.calibration.figures
    # The card's negative thresholds also hold at Indiana, which is not in DEMUR_DATA. That can only lower them.
    negative_metrics = {"coverage", "specificity", "false_negative_rate", "every_finding_answered"}
    for name in negative_metrics:
        assert measured["overall"][name]["value"] >= card_metrics["overall"][name]["value"]
    for name in card_metrics["overall"].keys() - negative_metrics - {"npv", "selective_accuracy"}:
        assert measured["overall"][name]["value"] == pytest.approx(card_metrics["overall"][name]["value"], abs=0.01)
    assert measured["overall"]["mean_auc"]["value"] >= 0.885
    assert min(measured["overall"][name]["value"] for name in ("sensitivity", "npv")) > 0
    assert measured["gate"]["stopped"]["value"] > 0.1
