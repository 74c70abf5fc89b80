"""Runs one fit with Lightning: seeded, resumable, and on any number of devices."""

import logging
import os
import signal
import sys
import threading
import time
import warnings
from pathlib import Path
from typing import Any, cast

import lightning as L
import torch
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.pytorch.callbacks import Callback, ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.utilities import rank_zero_only

from demur.errors import DemurError, DeviceError
from demur_training.engine.dynamics import SplitDynamics, TrainingDynamics
from demur_training.engine.lightning_module import ObjectiveModule
from demur_training.engine.objective import IndexedDataset, Objective
from demur_training.engine.schedule import Hardware, Schedule
from demur_training.engine.torch_files import save_torch_file

_LOG_FILE_REFRESH_BATCHES = 50  # the progress bar's interval when standard output is not a terminal


def fit_objective(
    objective: Objective,
    train: IndexedDataset,
    validation: IndexedDataset,
    schedule: Schedule,
    *,
    directory: Path,
    title: str,
    seed: int,
    hardware: Hardware,
) -> SplitDynamics:
    """Train `objective.network` in place, and return the recorded dynamics.

    `directory` holds the checkpoint, the logs and the result. An interrupted fit continues from its checkpoint, and a
    finished one only loads its result. `title` labels the progress bar and the epoch summaries.
    """
    result_path = directory / "result.pt"
    checkpoint_path = directory / "resume.ckpt"
    if not result_path.exists():
        module = ObjectiveModule(objective, train, validation, schedule, seed, directory, title)
        saver = _CheckpointSaver(checkpoint_path, hardware.save_every_s)
        trainer = _create_trainer(schedule, hardware, saver, title, objective.supports_cpu_bf16)
        try:
            with warnings.catch_warnings():
                # Lightning warns about loader workers, idle GPUs and frozen modules, all of which are deliberate.
                warnings.filterwarnings("ignore", module="lightning")
                trainer.fit(module, ckpt_path=checkpoint_path if checkpoint_path.exists() else None, weights_only=True)
        finally:
            if module.epoch_log:
                module.epoch_log.close()
        if trainer.is_global_zero:
            save_torch_file(module.get_result(), result_path)
            checkpoint_path.unlink()
        trainer.strategy.barrier()
        saver.exit_if_terminated(trainer)
    result = torch.load(result_path, map_location="cpu")
    objective.network.load_state_dict(result["weights"])
    objective.network.eval()
    return SplitDynamics(
        TrainingDynamics.from_totals(result["train"]), TrainingDynamics.from_totals(result["validation"])
    )


def is_first_process() -> bool:
    """Return whether this process has rank 0. Only that process writes the bundle."""
    return getattr(rank_zero_only, "rank", 0) == 0


def uses_cuda(hardware: Hardware) -> bool:
    return hardware.device == "cuda" or (hardware.device == "auto" and torch.cuda.is_available())


def has_bf16(cuda: bool) -> bool:
    """Return whether the GPU (if `cuda`) or the CPU computes in bf16 natively."""
    return torch.cuda.is_bf16_supported(including_emulation=False) if cuda else torch.cpu._is_avx512_bf16_supported()


class _CheckpointSaver(Callback):
    """Saves a checkpoint between batches every `interval_s` seconds. On SIGTERM it saves and exits."""

    def __init__(self, path: Path, interval_s: float) -> None:
        self.path = path
        self.interval_s = interval_s
        self.last_save_s = time.monotonic()
        self.is_terminated = False

    def on_train_start(self, *_: Any) -> None:
        # Lightning's handler exits with status 0 without saving. Lightning restores the original handler afterwards.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._handle_sigterm)

    def _handle_sigterm(self, *_: Any) -> None:
        self.is_terminated = True

    def on_train_batch_start(self, trainer: L.Trainer, module: L.LightningModule, batch: Any, index: int) -> None:
        is_due = self.is_terminated or time.monotonic() - self.last_save_s >= self.interval_s
        if trainer.strategy.reduce_boolean_decision(is_due, all=False):
            if index > 0:  # ModelCheckpoint has just saved the end of the previous epoch
                cast(ObjectiveModule, module).synchronize_records()
                trainer.save_checkpoint(self.path)
                self.last_save_s = time.monotonic()
            self.exit_if_terminated(trainer)

    def exit_if_terminated(self, trainer: L.Trainer) -> None:
        """Exit with status 143 if any process has received SIGTERM."""
        if trainer.strategy.reduce_boolean_decision(self.is_terminated, all=False):
            print("Stopped by SIGTERM. The run is saved, and the same command resumes it.", file=sys.stderr)
            raise SystemExit(128 + signal.SIGTERM)


class _TitledProgressBar(TQDMProgressBar):
    """A progress bar that shows the fit's title and epoch."""

    def __init__(self, title: str) -> None:
        super().__init__(refresh_rate=1 if os.isatty(1) else _LOG_FILE_REFRESH_BATCHES)
        self.title = title

    def on_train_start(self, trainer: L.Trainer, *args: Any) -> None:
        super().on_train_start(trainer, *args)
        self.on_train_epoch_start(trainer)  # Lightning skips this hook when it resumes within an epoch

    def on_train_epoch_start(self, trainer: L.Trainer, *args: Any) -> None:
        super().on_train_epoch_start(trainer, *args)
        self.train_progress_bar.set_description(f"{self.title} {trainer.current_epoch + 1}/{trainer.max_epochs}")


def _detect_cluster(hardware: Hardware) -> ClusterEnvironment | None:
    """Return the environment for a SLURM job, or None outside one.

    A job with one task starts its own processes. In a job with several tasks, each task is one process.
    """
    if not SLURMEnvironment.detect():
        return None
    task_count = int(os.environ["SLURM_NTASKS"])
    node_count = int(os.environ.get("SLURM_NNODES", 1))
    if task_count == 1 and hardware.nodes == 1:
        return LightningEnvironment()
    if task_count != hardware.devices * hardware.nodes or node_count != hardware.nodes:
        raise DemurError(
            f"SLURM has {task_count} tasks on {node_count} nodes, but the command has --devices {hardware.devices} and "
            f"--nodes {hardware.nodes}. Ask SLURM for --nodes={hardware.nodes} --ntasks-per-node={hardware.devices} "
            "and start the command with srun, or on one node ask for --ntasks=1."
        )
    return SLURMEnvironment(auto_requeue=False)


def _create_trainer(
    schedule: Schedule, hardware: Hardware, saver: _CheckpointSaver, title: str, supports_cpu_bf16: bool
) -> L.Trainer:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    is_cuda = uses_cuda(hardware)
    if is_cuda and not torch.cuda.is_available():
        raise DeviceError("PyTorch finds no GPU. Check the driver with nvidia-smi, or train with --device cpu.")
    use_bf16 = has_bf16(is_cuda) and (is_cuda or supports_cpu_bf16)
    epoch_saver = ModelCheckpoint(
        saver.path.parent, saver.path.stem, enable_version_counter=False, save_on_train_epoch_end=True
    )
    return L.Trainer(
        accelerator="cuda" if is_cuda else "cpu",
        devices=hardware.devices,
        num_nodes=hardware.nodes,
        precision="bf16-mixed" if use_bf16 else "32-true",
        max_epochs=schedule.epochs,
        gradient_clip_val=schedule.clip_norm,
        callbacks=[epoch_saver, saver, _TitledProgressBar(title)],
        plugins=_detect_cluster(hardware),
        logger=False,  # EpochLog owns the loggers, because it must restore the CSV file on resumption
        enable_model_summary=False,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
    )
