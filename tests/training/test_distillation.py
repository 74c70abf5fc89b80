"""The `distil` recipe: its batches, its targets, and what the student learns from them."""

import numpy as np
import pandas as pd
import pytest
import torch

from demur.schemas.screening import ImageFault
from demur_training.augmentation import batches
from demur_training.bundles.checkpoints import load_checkpoint
from demur_training.chest.distillation import steps
from demur_training.chest.distillation.batches import SCREENING_CLASSES, StudentBatchBuilder, count_twins
from demur_training.chest.images import read_pixels
from demur_training.chest.model.network import LogMeanExpTeacher
from demur_training.chest.recipes import CHEST_RECIPES, RecipeOverrides, get_chest_recipe
from demur_training.chest.task import ChestTrainingTask
from demur_training.chest.train import plan_run, train_ensemble
from demur_training.engine.config import TrainingConfig
from demur_training.engine.schedule import Hardware
from tests.samples import encode_image, load_chest_pixels
from tests.training.chest_dataset import make_spot_radiograph, write_chest_dataset
from tests.training.tiny_backbone import use_tiny_backbone

pytestmark = pytest.mark.slow


def run_recipe(recipe, directory, image_count, init=None):
    site = directory / "site"
    site.mkdir()
    write_chest_dataset(directory, image_count, seed=0)
    write_chest_dataset(site, 30, seed=1)
    run = TrainingConfig(directory, directory / "out", directory / "work", init, hardware=Hardware("cpu"))
    return train_ensemble(plan_run(run, recipe, ("spot",), site)).networks[0]


def test_a_batch_holds_degraded_radiographs_then_their_clean_twins_then_screening_examples(tmp_path):
    lateral = tmp_path / "lateral.png"
    lateral.write_bytes(encode_image(np.rot90(load_chest_pixels())))
    builder = StudentBatchBuilder(64, 0, [str(lateral)], [])
    clean = read_pixels(encode_image(load_chest_pixels()), 64)
    seen_classes = set()
    for start in range(0, 200, 20):
        indices = list(range(start, start + 20))
        images, batch_indices = builder([(clean[None], index) for index in indices])
        classes = [SCREENING_CLASSES[index] for index in builder.get_screening_classes(indices)]
        is_clean = (images[:, 0].numpy() == clean).all((1, 2))
        assert batch_indices.tolist() == indices
        assert len(classes) == len(images)
        assert is_clean[20 : 20 + count_twins(20)].all()
        assert all(name == "whole" for name, unchanged in zip(classes, is_clean, strict=True) if unchanged)
        seen_classes.update(classes)
    assert {ImageFault.LATERAL, ImageFault.SCREEN_PHOTOGRAPH, "other"} <= seen_classes


def test_a_small_map_warped_by_the_same_matrices_stays_aligned_with_its_image():
    torch.manual_seed(0)
    images = torch.zeros(8, 1, 112, 112)
    images[:, :, 32:48, 64:80] = 1
    matrices = batches.sample_affine_matrices(images, 30, (0.9, 1.2), 0.1)
    warped_maps = batches.warp_images(torch.nn.functional.avg_pool2d(images, 8), matrices, "bilinear")
    expected = torch.nn.functional.avg_pool2d(batches.warp_images(images, matrices, "bilinear"), 8)
    assert torch.cosine_similarity(warped_maps.flatten(1), expected.flatten(1)).min() > 0.95


@pytest.mark.parametrize(
    ("backbone", "options", "map_size"),
    [("resnet_tiny", {}, 2), ("vit_tiny_for_tests", {"dynamic_img_size": True, "dynamic_img_pad": True}, 5)],
)
def test_a_teachers_odds_are_the_mean_odds_of_its_map(backbone, options, map_size):
    logits, maps = LogMeanExpTeacher(backbone, 3, 64, **options).eval().predict(255 * torch.rand(2, 1, 96, 96))
    assert maps.shape == (2, 3, map_size, map_size)
    torch.testing.assert_close(logits.exp(), maps.exp().mean((2, 3)))


def test_the_gpu_recipes_student_learns_what_only_its_teachers_know(tmp_path, monkeypatch):
    """The table's edema labels are random. The teachers' edema logits are replaced by ones that follow the spot."""
    compute_predictions = steps.compute_teacher_predictions

    def plant_edema_logits(data, *arguments):
        predictions = compute_predictions(data, *arguments)
        predictions["logits"][:] = 12 * torch.tensor(data.train.get_label_array(("spot",))) - 6
        return predictions

    monkeypatch.setattr(steps, "compute_teacher_predictions", plant_edema_logits)
    overrides = RecipeOverrides(epochs=8, batch_size=8, learning_rate=2e-3, size=64, evidence_head=False)
    student = run_recipe(use_tiny_backbone(CHEST_RECIPES["distil"]).apply_overrides(overrides), tmp_path, 48)

    *teacher_logs, student_log = (pd.read_csv(path) for path in sorted(tmp_path.glob("work/**/metrics.csv")))
    terms = ["bce", "consistency", "distillation", "maps", "offset", "screening", "total"]
    assert len(teacher_logs) == 2
    assert sorted(student_log.filter(like="loss/")) == [f"loss/{term}" for term in terms]
    assert student_log["validation_auc"].iloc[-1] > 0.9
    assert student_log["loss/distillation"].iloc[-1] < student_log["loss/distillation"].iloc[0]
    rng = np.random.default_rng(5)
    images = np.stack([read_pixels(make_spot_radiograph(rng, spot), 64) for spot in [True, False] * 4])
    edema_logits = student(torch.tensor(images)[:, None].float()).logits[:, 1]
    assert edema_logits[::2].min() > edema_logits[1::2].max()


def test_on_a_cpu_the_initial_model_teaches_and_keeps_its_first_blocks(tmp_path):
    recipe = get_chest_recipe("distil", is_cuda=False)
    recipe = recipe.apply_overrides(RecipeOverrides(epochs=1, batch_size=4, size=64, evidence_head=False))
    student = run_recipe(recipe, tmp_path, 24, init="chest")
    checkpoint = load_checkpoint("chest")
    initial = checkpoint.restore_network(ChestTrainingTask().build_network(checkpoint.card)).networks[0]
    for student_part, initial_part in ((student.block, initial.block), (student.body[:4], initial.body[:4])):
        torch.testing.assert_close(student_part.state_dict(), initial_part.state_dict())
    assert not torch.equal(student.body[-1].weight, initial.body[-1].weight)
    assert all(parameter.isfinite().all() for parameter in student.parameters())
    # The initial model has edema, but not the new label.
    (path,) = tmp_path.glob("work/*/predictions.pt")
    assert torch.load(path)["logits"].isfinite().all(0).tolist() == [False, True]
