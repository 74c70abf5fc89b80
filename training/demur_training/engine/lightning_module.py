"""The Lightning module that optimises an objective, averages its weights and records its dynamics."""

import math
from pathlib import Path
from typing import Any, cast

import lightning as L
import torch
from torch import Tensor
from torch.optim.swa_utils import AveragedModel, get_swa_avg_fn
from torch.utils.data import DataLoader, Dataset

from demur.errors import DemurError
from demur.inference.cores import count_available_cores
from demur_training.engine.dynamics import TrainingDynamics
from demur_training.engine.epoch_log import EpochLog
from demur_training.engine.objective import IndexedDataset, Objective
from demur_training.engine.sampler import EpochBatchSampler
from demur_training.engine.schedule import Schedule

_MAX_AVERAGED_SNAPSHOTS = 100
_MAX_LOADER_PROCESSES = 8  # per GPU


class ObjectiveModule(L.LightningModule):
    """Trains `objective.network`. Its checkpoints hold all that a resumed run needs to match an uninterrupted one."""

    def __init__(
        self,
        objective: Objective,
        train: IndexedDataset,
        validation: IndexedDataset,
        schedule: Schedule,
        seed: int,
        log_directory: Path,
        title: str,
    ) -> None:
        super().__init__()
        self.objective = objective
        self.datasets = {"train": train, "validation": validation}
        self.schedule = schedule
        self.seed = seed
        self.log_directory = log_directory
        self.title = title
        objective.network.train()
        # The default averaging function on a GPU cannot handle batch norm's integer counters.
        self.averaged = AveragedModel(objective.network, avg_fn=get_swa_avg_fn(), use_buffers=True)
        self.averaged.requires_grad_(False).eval()
        self.dynamics = self._create_dynamics(torch.device("cpu"))
        self.loss_sums: dict[str, float] = {}  # by term: the sum of the current epoch's batch means
        self.completed_epochs: list[dict[str, float]] = []
        self.completed_batches: dict[int, int] = {}  # by epoch, from a checkpoint that was saved within it
        self.epoch_log: EpochLog | None = None
        # This process's records since the last call of `synchronize_records`.
        self.local_dynamics: dict[str, TrainingDynamics] = {}
        self.local_loss_sums: dict[str, Tensor] = {}

    def _create_dynamics(self, device: torch.device) -> dict[str, TrainingDynamics]:
        return {
            split: TrainingDynamics(len(dataset), self.objective.logit_count, device)
            for split, dataset in self.datasets.items()
        }

    def train_dataloader(self) -> DataLoader[tuple[Tensor, int]]:
        dataset = self.datasets["train"]
        fraction = self.schedule.sample_fraction
        weights = self.objective.get_sampling_weights(len(dataset)) if fraction < 1 else torch.ones(len(dataset))
        sampler = self._create_sampler(weights, fraction)
        sampler.completed_batches = self.completed_batches
        return self._create_loader(dataset, sampler, self.objective.collate)

    def val_dataloader(self) -> DataLoader[tuple[Tensor, int]]:
        dataset = self.datasets["validation"]
        return self._create_loader(dataset, self._create_sampler(torch.ones(len(dataset)), 1), Objective.collate)

    def _create_sampler(self, weights: Tensor, fraction: float) -> EpochBatchSampler:
        batch_size = self.schedule.batch_size
        return EpochBatchSampler(weights, fraction, batch_size, self.seed, self.global_rank, self.trainer.world_size)

    def _create_loader(
        self, dataset: IndexedDataset, sampler: EpochBatchSampler, collate: Any
    ) -> DataLoader[tuple[Tensor, int]]:
        is_cuda = self.device.type == "cuda"
        spare_cores = max(count_available_cores() // self.trainer.num_devices - 1, 0)
        worker_count = min(_MAX_LOADER_PROCESSES, spare_cores) if is_cuda else 0
        return DataLoader(
            cast(Dataset[Any], dataset),
            batch_sampler=sampler,
            collate_fn=collate,
            num_workers=worker_count,
            persistent_workers=worker_count > 0,
            pin_memory=is_cuda,
            generator=torch.Generator(),  # so that the loader does not consume the seeded global generator
        )

    def configure_optimizers(self) -> Any:
        schedule = self.schedule
        step_count = self.step_count = int(self.trainer.estimated_stepping_batches)
        optimizer = torch.optim.AdamW(
            self.objective.network.parameters(),
            schedule.learning_rate,
            weight_decay=schedule.weight_decay,
            fused=self.device.type == "cuda" and schedule.clip_norm is None,
        )

        def compute_rate_factor(step: int) -> float:
            warm_up_factor = min(1.0, (step + 1) / max(1.0, schedule.warm_up * step_count))
            if schedule.cosine_epochs is None:
                return warm_up_factor
            angle = math.pi * step / step_count * schedule.epochs / schedule.cosine_epochs
            return warm_up_factor * (1 + math.cos(angle)) / 2

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, compute_rate_factor)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_train_start(self) -> None:
        self.local_dynamics = self._create_dynamics(self.device)
        if self.trainer.is_global_zero:
            self.epoch_log = EpochLog(self.log_directory, self.title, self.completed_epochs, self.print)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        # Reseeding at every step makes a resumed run identical to an uninterrupted one.
        torch.manual_seed(hash((self.seed, self.global_step, self.global_rank)))
        inputs, indices = batch
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            augmented = self.objective.augment(inputs.float())
        loss = self.objective.compute_loss(augmented, indices)
        self.local_dynamics["train"].record(indices, loss.logits)
        for name, term in loss.terms.items():
            self.local_loss_sums[name] = self.local_loss_sums.get(name, 0) + term.detach().float()
        total = loss.total
        self.log("loss", total, prog_bar=True, batch_size=len(indices))
        return total

    def on_train_batch_end(self, *_: Any) -> None:
        remaining_steps = self.step_count - self.global_step
        averaged_steps = self.schedule.weight_averaging * self.step_count
        snapshot_interval = math.ceil((averaged_steps + 1) / _MAX_AVERAGED_SNAPSHOTS)
        if remaining_steps <= averaged_steps and remaining_steps % snapshot_interval == 0:
            self.averaged.update_parameters(self.objective.network)

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        inputs, indices = batch
        self.local_dynamics["validation"].record(indices, self.objective.compute_logits(inputs.float()))

    def on_train_epoch_end(self) -> None:
        validation_logits = self.synchronize_records()["validation"].mean_logits
        batch_count = self.trainer.num_training_batches
        terms = {f"loss/{name}": total / batch_count for name, total in self.loss_sums.items()}
        metrics = {
            "epoch": self.current_epoch + 1,
            "validation_auc": self.objective.compute_validation_auc(validation_logits),
            "loss/total": sum(terms.values()),
            **terms,
        }
        self.loss_sums = {}
        self.completed_epochs.append(metrics)
        if self.epoch_log:
            self.epoch_log.write(metrics)

    def synchronize_records(self) -> dict[str, TrainingDynamics]:
        """Add all processes' local records to the shared ones, and return the added dynamics by split.

        Raises:
            DemurError: If a recorded logit is not finite.
        """
        strategy = self.trainer.strategy
        added = {}
        for split, local in self.local_dynamics.items():
            added[split] = TrainingDynamics.from_totals(strategy.reduce(local.totals, reduce_op="sum").cpu())
            self.dynamics[split].totals += added[split].totals
            local.totals.zero_()
            if not added[split].totals.isfinite().all():
                raise DemurError(
                    f"Training diverged in epoch {self.current_epoch + 1}: the logits are not finite. "
                    f"Try a --learning-rate below {self.schedule.learning_rate:g}."
                )
        for name, total in self.local_loss_sums.items():
            self.loss_sums[name] = self.loss_sums.get(name, 0) + float(strategy.reduce(total, reduce_op="mean"))
        self.local_loss_sums = {}
        return added

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["dynamics"] = {split: dynamics.totals for split, dynamics in self.dynamics.items()}
        checkpoint["loss_sums"] = self.loss_sums
        checkpoint["completed_epochs"] = self.completed_epochs

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.dynamics = {
            split: TrainingDynamics.from_totals(totals) for split, totals in checkpoint["dynamics"].items()
        }
        self.loss_sums = checkpoint["loss_sums"]
        self.completed_epochs = checkpoint["completed_epochs"]
        progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]["current"]
        if progress["ready"] > progress["completed"]:  # saved at the start of a batch, within an epoch
            self.completed_batches = {checkpoint["epoch"]: progress["completed"]}

    def get_result(self) -> dict[str, object]:
        """Return the averaged weights and each split's dynamics, as tensors that `torch.save` can store."""
        totals = {split: dynamics.totals for split, dynamics in self.dynamics.items()}
        return {"weights": self.averaged.module.state_dict(), **totals}
