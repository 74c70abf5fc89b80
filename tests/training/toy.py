"""A toy problem for the training loop.

As a program: toy.py DIRECTORY PROCESS_COUNT [KILL_STEP] [SIGNAL] [SAVE_INTERVAL_S]
"""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import torch

from demur_training.engine.epoch_log import compute_mean_auc
from demur_training.engine.objective import BatchLoss, Objective
from demur_training.engine.schedule import Hardware, Schedule
from demur_training.engine.trainer import fit_objective

INPUTS = np.random.default_rng(0).integers(256, size=(41, 4), dtype=np.uint8)
LABELS = torch.tensor(INPUTS[:, 0] > INPUTS[:, 1])
SAMPLES = [(inputs, index) for index, inputs in enumerate(INPUTS)]
VALIDATION_COUNT = 7


class ToyObjective(Objective):
    """Learns whether the first input exceeds the second. Its second logit is a copy of the first input."""

    logit_count = 2

    def __init__(self, kill_step=None, kill_signal=signal.SIGKILL):
        super().__init__()
        torch.manual_seed(0)
        self.network = torch.nn.Linear(4, 1)
        self.kill_step = kill_step
        self.kill_signal = kill_signal
        self.step_count = 0

    def augment(self, inputs):
        return inputs + torch.nn.functional.pad(torch.randn(len(inputs), 3, device=inputs.device), (1, 0))

    def compute_logits(self, inputs):
        return torch.cat([self.network(inputs / 128 - 1).float(), inputs[:, :1]], dim=1)

    def compute_validation_auc(self, logits):
        return compute_mean_auc(logits[:, :1], LABELS[:VALIDATION_COUNT, None].long())

    def compute_loss(self, inputs, indices):
        self.step_count += 1
        if self.step_count == self.kill_step:
            os.kill(os.getpid(), self.kill_signal)
        logits = self.compute_logits(inputs)
        bce = torch.nn.functional.binary_cross_entropy_with_logits(logits[:, 0], LABELS.to(inputs)[indices])
        return BatchLoss({"bce": bce, "constant": bce.new_tensor(0.25)}, logits)


def train(
    directory, process_count=1, kill_step=None, kill_signal=signal.SIGKILL, save_every_s=180, seed=0, device="cpu"
):
    objective = ToyObjective(kill_step, kill_signal)
    schedule = Schedule(8, 8, 1.0, warm_up=0.1, cosine_epochs=8, weight_averaging=0.8)
    hardware = Hardware(device, process_count, save_every_s=save_every_s)
    validation = SAMPLES[:VALIDATION_COUNT]
    dynamics = fit_objective(
        objective, SAMPLES, validation, schedule, directory=Path(directory), title="toy", seed=seed, hardware=hardware
    )
    return objective, dynamics


if __name__ == "__main__":
    train(sys.argv[1], *map(int, sys.argv[2:]))
