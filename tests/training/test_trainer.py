import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from demur.errors import DemurError
from demur_training.engine.sampler import EpochBatchSampler
from tests.training import toy


def run_toy_program(*arguments, **environment):
    return subprocess.run(
        [sys.executable, toy.__file__, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=200,
        env=os.environ | environment,
    )


def assert_trained_with_complete_dynamics(objective, dynamics):
    inputs = torch.tensor(toy.INPUTS).float()
    assert ((objective.compute_logits(inputs)[:, 0] > 0) == (inputs[:, 0] > inputs[:, 1])).float().mean() > 0.9
    torch.testing.assert_close(dynamics.train.mean_logits[:, 1], inputs[:, 0])
    torch.testing.assert_close(dynamics.validation.mean_logits[:, 1], inputs[:7, 0])


@pytest.mark.parametrize(
    ("stop_signal", "save_every_s", "status", "remaining_steps"),
    [(signal.SIGKILL, 180, -9, 24), (signal.SIGKILL, 0, -9, 22), (signal.SIGTERM, 180, 143, 21)],
    ids=["from the epoch's end", "from a timed save", "from a SIGTERM"],
)
def test_an_interrupted_run_resumes_to_the_same_weights_dynamics_and_metrics(
    tmp_path, stop_signal, save_every_s, status, remaining_steps
):
    assert run_toy_program(tmp_path / "killed", 1, 27, int(stop_signal), save_every_s).returncode == status
    resumed, resumed_dynamics = toy.train(tmp_path / "killed")
    reference, reference_dynamics = toy.train(tmp_path / "reference")
    assert (resumed.step_count, reference.step_count) == (remaining_steps, 48)
    torch.testing.assert_close(resumed.network.state_dict(), reference.network.state_dict(), rtol=0, atol=0)
    assert torch.equal(resumed_dynamics.train.totals, reference_dynamics.train.totals)
    assert torch.equal(resumed_dynamics.validation.totals, reference_dynamics.validation.totals)
    pd.testing.assert_frame_equal(*(pd.read_csv(tmp_path / name / "metrics.csv") for name in ("killed", "reference")))
    assert_trained_with_complete_dynamics(reference, reference_dynamics)
    assert not torch.equal(toy.train(tmp_path / "other", seed=1)[0].network.weight, reference.network.weight)


def test_each_epochs_metrics_are_written_to_the_terminal_a_csv_file_and_tensorboard(tmp_path, capsys):
    toy.train(tmp_path)
    metrics = pd.read_csv(tmp_path / "metrics.csv")
    assert list(metrics["epoch"]) == list(range(1, 9))
    assert list(metrics["loss/constant"]) == [0.25] * 8
    assert list(metrics["loss/total"]) == pytest.approx(list(metrics["loss/bce"] + 0.25))
    assert metrics["loss/bce"].iloc[-1] < metrics["loss/bce"].iloc[0]
    assert metrics["validation_auc"].iloc[-1] == 1  # the classes are linearly separable
    assert "toy epoch 8: validation_auc 1  loss/total" in capsys.readouterr().out
    events = EventAccumulator(str(tmp_path)).Reload()
    for name in ("validation_auc", "loss/bce", "loss/total"):
        assert [event.value for event in events.Scalars(name)] == pytest.approx(list(metrics[name]))


def make_slurm_environment(rank, task_count):
    ranks = {
        "SLURM_NTASKS": task_count,
        "SLURM_PROCID": rank,
        "SLURM_LOCALID": rank,
        "SLURM_NODEID": 0,
        "SLURM_NNODES": 1,
    }
    job = {"SLURM_JOB_NAME": "train", "SLURM_NTASKS_PER_NODE": task_count, "SLURM_NODELIST": "127.0.0.1"}
    return {name: str(value) for name, value in (ranks | job).items()}


def test_a_slurm_task_count_that_does_not_match_the_devices_is_rejected(tmp_path, monkeypatch):
    for name, value in make_slurm_environment(0, 4).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(DemurError, match="--ntasks-per-node=2"):
        toy.train(tmp_path, 2)


@pytest.mark.parametrize("task_count", [1, 2])
def test_two_processes_train_under_slurm_and_record_every_sample(tmp_path, task_count):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    with ThreadPoolExecutor(task_count) as pool:
        # With no time between saves, the dynamics are synchronised at every step.
        jobs = [make_slurm_environment(rank, task_count) | {"MASTER_PORT": port} for rank in range(task_count)]
        runs = list(pool.map(lambda job: run_toy_program(tmp_path, 2, 0, 9, 0, **job), jobs))
    assert [run.returncode for run in runs] == [0] * task_count, runs[0].stderr
    assert "3/3" in runs[0].stdout  # each process ran half of the six batches
    objective, dynamics = toy.train(tmp_path)
    assert objective.step_count == 0
    assert list(pd.read_csv(tmp_path / "metrics.csv")["loss/constant"]) == [0.25] * 8
    assert_trained_with_complete_dynamics(objective, dynamics)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_loop_trains_on_a_gpu(tmp_path):
    assert_trained_with_complete_dynamics(*toy.train(tmp_path, device="cuda"))


def test_a_partial_epoch_samples_by_weight_without_replacement():
    weights = torch.tensor([1.0] * 300 + [5.0] * 100)
    indices = [index for rank in (0, 1) for batch in EpochBatchSampler(weights, 0.5, 16, 0, rank, 2) for index in batch]
    assert len(indices) == len(set(indices)) == 200
    assert sum(index >= 300 for index in indices) > 75
