import copy
from dataclasses import asdict

import numpy as np
import pytest
import torch

from demur.inference.engine import Device
from demur.inference.factory import open_engine
from demur_training.chest.images import read_pixels
from demur_training.chest.model.architecture import Architecture
from demur_training.chest.model.network import AduraNet, Ensemble
from demur_training.chest.model.pruning import prune_bottlenecks
from demur_training.engine import onnx_export
from tests.samples import encode_image, load_chest_pixels
from tests.training.tiny_backbone import TINY_BACKBONE

WIDTHS = [16, 24, 32, 40]


@pytest.fixture(scope="module")
def images():
    return torch.tensor(np.stack([read_pixels(encode_image(load_chest_pixels()[5 * top :]), 64) for top in range(24)]))[
        :, None
    ].float()


@pytest.fixture
def network(seeded_timm_weights):
    torch.manual_seed(0)
    return (
        AduraNet(3, backbone=TINY_BACKBONE, evidence_count=2, block=False, pretrained=True).eval().requires_grad_(False)
    )


def test_channels_that_are_copies_of_others_are_pruned_without_changing_the_network(network, images):
    for block, width in zip(network.get_dense_blocks(), WIDTHS, strict=True):
        for layer in block.values():
            copied = torch.randperm(128) % width
            for item in (layer.conv1.weight, *layer.norm2.state_dict().values()):
                item.copy_(item[copied] if item.ndim else item)
    original = copy.deepcopy(network).double()
    prune_bottlenecks(network, WIDTHS, images)
    assert network.widths == WIDTHS
    actual, expected = (item(images.double()).feature_maps for item in (network.double(), original))
    assert (actual - expected).norm() < 0.01 * expected.norm()


@pytest.mark.slow
def test_a_narrow_network_with_a_narrow_block_is_served_and_rebuilt_from_its_card(network, images):
    network.replace_bottlenecks(WIDTHS)
    plain = network.eval().run_stem_and_block(images)[0]
    for weight in network.add_block(residual=True, channels=16).parameters():
        torch.nn.init.normal_(weight, std=0.1)
    assert (network.run_stem_and_block(images)[0] != plain).any((0, 2, 3)).tolist() == [True] * 16 + [False] * 48

    model = onnx_export.to_onnx(Ensemble([network]), (64, 64))
    rebuilt = Architecture(**asdict(Architecture.from_ensemble(Ensemble([network])))).build()
    onnx_export.restore_weights(rebuilt, onnx_export.extract_weights(model))
    with open_engine(model, (64, 64), Device.CPU) as engine:
        outputs = engine.run(images[0].numpy())["features"]
    np.testing.assert_allclose(rebuilt(images[:1])["features"][0].detach(), outputs, atol=1e-5 * outputs.max())
