"""The chest recipes. Each is a list of steps, with the settings that apply before and after training."""

from dataclasses import dataclass, replace
from enum import StrEnum

from demur.labels.vocabulary import BlankPolicy
from demur_training.chest.choices import ChestRecipeName, Reduction
from demur_training.chest.distillation.objective import DistillationWeights
from demur_training.chest.distillation.steps import Distil, DropLowResolution, TrainLocalisingTeacher
from demur_training.chest.objectives import LossSettings
from demur_training.chest.steps import (
    AddBlock,
    BuildNetworks,
    CacheTeacherOutputs,
    ChestStep,
    CorrectPriorShift,
    DeriveUncertainLabels,
    DistilFeatures,
    Fit,
    FoldBlock,
    Pretrain,
    Prune,
    RefitEvidenceHead,
    TrainingStep,
)
from demur_training.datasets.labels import UncertainPolicy
from demur_training.engine.schedule import Schedule


class LabelSet(StrEnum):
    """The label columns for which the network has a logit."""

    FINDINGS = "findings"
    TABLE = "table"  # the findings, and the table's other columns as auxiliary labels
    INITIAL_MODEL = "initial-model"  # the table's columns that the initial model has


class ThresholdMethod(StrEnum):
    CALIBRATED = "calibrated"
    PUBLISHED = "published"  # the paper's: the sigmoid, with one threshold at 0.5


@dataclass(frozen=True)
class RecipeOverrides:
    """The command-line options that modify a recipe. The defaults change nothing."""

    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    size: int | None = None  # of the last training step; it also caps the earlier ones
    backbones: tuple[str, ...] = ()
    block: bool = True
    evidence_head: bool = True
    lambda_unc: float | None = None
    orthogonality: Reduction | None = None
    blank: BlankPolicy | None = None
    uncertain: UncertainPolicy = UncertainPolicy.KEEP


@dataclass(frozen=True)
class ChestRecipe:
    steps: tuple[ChestStep, ...]
    label_set: LabelSet = LabelSet.TABLE
    decision_rule: ThresholdMethod = ThresholdMethod.CALIBRATED
    blank: BlankPolicy | None = None
    uncertain: UncertainPolicy = UncertainPolicy.KEEP
    validation_fraction: float = 0.15  # of the patients, if the table has no validation split

    @property
    def training_steps(self) -> list[TrainingStep]:
        return [step for step in self.steps if isinstance(step, TrainingStep)]

    @property
    def input_size(self) -> int:
        """The input size of the exported network, which is that of the last training step."""
        return self.training_steps[-1].size

    def apply_overrides(self, overrides: RecipeOverrides) -> ChestRecipe:
        """Return the recipe with `overrides` applied to its steps, and without the steps that they disable."""
        input_size = overrides.size or self.input_size
        steps = []
        for step in self.steps:
            if _is_disabled(step, overrides):
                continue
            if isinstance(step, TrainingStep):
                size = input_size if step.size == self.input_size else min(step.size, overrides.size or step.size)
                schedule = step.schedule.apply_overrides(
                    overrides.epochs, overrides.batch_size, overrides.learning_rate
                )
                step = replace(step, size=size, schedule=schedule)
            steps.append(_apply_model_overrides(step, overrides))
        return replace(self, steps=tuple(steps), blank=overrides.blank or self.blank, uncertain=overrides.uncertain)


def _is_disabled(step: ChestStep, overrides: RecipeOverrides) -> bool:
    match step:
        case AddBlock():
            return not overrides.block
        case DeriveUncertainLabels() | RefitEvidenceHead():
            return overrides.uncertain is not UncertainPolicy.KEEP or not overrides.evidence_head
    return False


def _apply_model_overrides(step: ChestStep, overrides: RecipeOverrides) -> ChestStep:
    match step:
        case BuildNetworks():
            backbones = overrides.backbones or step.backbones
            return replace(step, backbones=backbones, evidence_head=overrides.evidence_head, keep_block=overrides.block)
        case Fit():
            loss = replace(
                step.loss,
                lambda_unc=step.loss.lambda_unc if overrides.lambda_unc is None else overrides.lambda_unc,
                orthogonality=overrides.orthogonality or step.loss.orthogonality,
            )
            return replace(step, loss=loss)
        case RefitEvidenceHead() if overrides.lambda_unc is not None:
            return replace(step, lambda_unc=overrides.lambda_unc)
    return step


def _make_cosine_schedule(
    epochs: int, batch_size: int, learning_rate: float, weight_averaging: float, sample_fraction: float = 1
) -> Schedule:
    return Schedule(
        epochs,
        batch_size,
        learning_rate,
        weight_decay=0.05,
        warm_up=0.1,
        cosine_epochs=epochs,
        weight_averaging=weight_averaging,
        clip_norm=1.0,
        sample_fraction=sample_fraction,
    )


_PRETRAIN = Pretrain(backbone="densenet121", size=128, schedule=_make_cosine_schedule(10, 32, 4e-4, 0.5))
_FINETUNE_LOSS = LossSettings(lambda_dir=0.05, orthogonality=Reduction.MEAN, distillation_weight=0.6)

CHEST_RECIPES = {
    ChestRecipeName.PAPER: ChestRecipe(  # Section 3.4
        steps=(
            BuildNetworks(pretrained=False),
            AddBlock(residual=False),
            Fit(
                size=320,
                schedule=Schedule(100, 16, 3e-4, weight_decay=1e-5, cosine_epochs=100),
                loss=LossSettings(lambda_dir=0.2, orthogonality=Reduction.SUM),
            ),
            FoldBlock(),
        ),
        label_set=LabelSet.FINDINGS,
        decision_rule=ThresholdMethod.PUBLISHED,
        blank=BlankPolicy.UNCERTAIN,
        validation_fraction=0.04,
    ),
    ChestRecipeName.FINETUNE: ChestRecipe(
        steps=(
            CorrectPriorShift(),
            _PRETRAIN,
            BuildNetworks(),
            DeriveUncertainLabels(),
            Fit(size=224, schedule=_make_cosine_schedule(6, 16, 2e-4, 0.4, sample_fraction=0.5), loss=_FINETUNE_LOSS),
            DeriveUncertainLabels(),  # with --init, the first dynamics come from the previous step
            AddBlock(),
            Fit(size=320, schedule=_make_cosine_schedule(2, 16, 1e-4, 0.5, sample_fraction=0.5), loss=_FINETUNE_LOSS),
            RefitEvidenceHead(),
        ),
    ),
    ChestRecipeName.DISTIL: ChestRecipe(
        steps=(
            CorrectPriorShift(),
            TrainLocalisingTeacher(
                backbone="convnext_tiny.fb_in22k_ft_in1k",
                timm_options={"drop_path_rate": 0.2},
                size=448,
                schedule=_make_cosine_schedule(12, 48, 2e-4, 0.4, sample_fraction=0.5),
            ),
            TrainLocalisingTeacher(
                backbone="vit_base_patch14_dinov2.lvd142m",
                timm_options={"drop_path_rate": 0.15, "dynamic_img_size": True, "dynamic_img_pad": True},
                size=392,
                schedule=_make_cosine_schedule(12, 48, 4e-5, 0.4, sample_fraction=0.5),
            ),
            BuildNetworks(),
            AddBlock(),
            Distil(
                size=320,
                schedule=_make_cosine_schedule(48, 72, 1e-3, 0.1, sample_fraction=0.5),
                weights=DistillationWeights(
                    labels=0.15, teacher_findings=4, teacher_auxiliary_labels=4, consistency=0.25
                ),
            ),
            RefitEvidenceHead(),
        ),
    ),
    ChestRecipeName.SLIM: ChestRecipe(
        steps=(
            BuildNetworks(),
            CacheTeacherOutputs(),
            Prune(widths=(32, 48, 64, 64)),
            DistilFeatures(size=256, schedule=_make_cosine_schedule(3, 12, 1.5e-4, 0.2)),
            AddBlock(channels=16),
            DistilFeatures(size=256, schedule=_make_cosine_schedule(1, 12, 6e-5, 0.5)),
            RefitEvidenceHead(),
        ),
        label_set=LabelSet.INITIAL_MODEL,
    ),
}

# Without a GPU the teachers are too slow. The initial model teaches instead, or without one a small DenseNet.
CPU_DISTIL_RECIPE = ChestRecipe(
    steps=(
        DropLowResolution(),
        _PRETRAIN,
        BuildNetworks(),
        AddBlock(),
        Distil(
            size=256,
            frozen_dense_blocks=2,
            schedule=_make_cosine_schedule(3, 14, 3e-4, 0.4, sample_fraction=0.4),
            # The initial model knows nothing new, so it only keeps the findings from fitting the labels' noise.
            weights=DistillationWeights(
                labels=1, teacher_findings=0.8, teacher_auxiliary_labels=0.15, consistency=0.06
            ),
        ),
        RefitEvidenceHead(max_images=1_200),
    ),
)


def get_chest_recipe(name: ChestRecipeName, is_cuda: bool) -> ChestRecipe:
    """Return the recipe `name` for a GPU (if `is_cuda`) or for a CPU."""
    return CPU_DISTIL_RECIPE if name == ChestRecipeName.DISTIL and not is_cuda else CHEST_RECIPES[name]
