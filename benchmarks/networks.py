"""Times inference and training of the chest network against its literal PyTorch form, with the same weights."""

import copy

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.files import make_enlarged_radiograph
from benchmarks.timing import measure_seconds, print_timings, time_interleaved
from demur.inference.engine import Device
from demur.inference.factory import open_engine
from demur.settings import read_settings
from demur_training.chest.images import read_radiograph
from demur_training.chest.model.network import AduraNet, Ensemble
from demur_training.chest.objectives import AduraObjective
from demur_training.chest.recipes import CHEST_RECIPES
from demur_training.chest.targets import ChestTargets
from demur_training.engine.onnx_export import to_onnx
from demur_training.engine.trainer import has_bf16
from tests.reference_block import ReferenceBlock
from tests.samples import encode_image

SIZE = 320
BATCH = 4


def build_network_pair():
    torch.manual_seed(0)
    literal = AduraNet(14, evidence_count=5, block=False)
    torch.nn.init.normal_(literal.add_block(residual=False).offsets.weight, std=0.3)
    folded = copy.deepcopy(literal)
    literal.block = ReferenceBlock(literal.block)
    for transition in literal.body[1:-2:2]:  # the published DenseNet pools after the convolution
        pool = transition.pool
        del transition.pool
        transition.pool = pool
    return literal, folded


def measure_inference(directory, device):
    literal, folded = build_network_pair()
    folded.block.fold()
    precision = read_settings().create_predictor().tasks[0].engine.precision  # the shipped bundle's precision
    engine = open_engine(to_onnx(Ensemble([folded]), (SIZE, SIZE)), (SIZE, SIZE), Device(device), [precision])
    image = np.random.default_rng(0).integers(256, size=(SIZE, SIZE), dtype=np.uint8)

    def make_eager_runner(network):
        network = Ensemble([network]).eval().requires_grad_(False).to(device)
        return torch.inference_mode()(
            lambda: network(torch.tensor(image, device=device).float()[None, None])["logits"][0].cpu()
        )

    implementations = {
        "literal, eager PyTorch": make_eager_runner(literal),
        "folded, eager PyTorch": make_eager_runner(folded),
        f"Demur ({engine.name}, {engine.precision})": lambda: engine.run(image)["logits"],
    }
    logits = [np.asarray(run()) for run in implementations.values()]
    np.testing.assert_allclose(logits[-1], logits[0], atol=0.05)
    medians = time_interleaved(implementations, rounds=5, calls=5)
    print_timings(f"The chest network on one {SIZE} px image", medians)

    with FlopCounterMode(display=False) as counter:
        implementations["folded, eager PyTorch"]()
    gflop = counter.get_total_flops() / 1e9
    served_s = list(medians.values())[-1]
    square = torch.rand(2048, 2048, device=device, dtype=torch.bfloat16 if "bf16" in precision else torch.float32)
    peak = 2 * 2048**3 / 1e9 / min(measure_seconds(lambda: (square @ square)[0, 0].item()) for _ in range(10))
    print(f"  {gflop:.1f} GFLOP at {gflop / served_s:.0f} GFLOP/s; a large matrix product reaches {peak:.0f}")


def measure_training(directory, device):
    """Time one training step of the `paper` recipe, with no frozen layer."""
    literal, folded = build_network_pair()
    images = torch.rand(BATCH, 1, SIZE, SIZE, device=device) * 255
    rows = torch.arange(BATCH, device=device)
    labels = np.random.default_rng(0).integers(-1, 2, (BATCH, 14))
    targets = ChestTargets(labels, labels[:, :5], np.zeros((BATCH, 14), np.float32), np.zeros(BATCH, bool), labels)

    def make_step_function(network, bf16):
        objective = AduraObjective(network, targets, CHEST_RECIPES["paper"].training_steps[-1].loss).to(device)
        optimizer = torch.optim.AdamW(network.parameters(), 1e-5)

        def run_step():
            augmented = objective.augment(images)
            with torch.autocast(device, torch.bfloat16, enabled=bf16):
                loss = objective.compute_loss(augmented, rows).total
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss.item()

        return run_step

    bf16 = not read_settings().f32 and has_bf16(device == "cuda")
    file = encode_image((make_enlarged_radiograph(1024, 1024) >> 4).astype(np.uint8))
    implementations = {
        "literal block on torchvision's operator, f32": make_step_function(literal, bf16=False),
        f"Demur, {'bf16' if bf16 else 'f32'}": make_step_function(folded, bf16),
        "reading the batch from 1024 px PNG files": lambda: [read_radiograph(file, SIZE) for _ in range(BATCH)],
    }
    print_timings(
        f"One training step on {BATCH} images of {SIZE} px", time_interleaved(implementations, rounds=1, calls=2)
    )
