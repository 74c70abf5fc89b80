import copy

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch

from demur.inference.engine import Device
from demur.inference.factory import open_engine
from demur_training.chest.model.block import AdaptiveDeformableBlock
from demur_training.chest.model.network import AduraNet, Ensemble, Teacher, standardise_images
from demur_training.engine import onnx_export
from tests.reference_block import ReferenceBlock


def make_published_block(channels):
    """Its offsets reach the bound of 5 pixels, far past the map's edge."""
    torch.manual_seed(0)
    block = AdaptiveDeformableBlock(channels, residual=False)
    torch.nn.init.normal_(block.offsets.weight, std=1.5)
    return block


@pytest.mark.parametrize("size", [(32, 32), (24, 37)])
def test_the_folded_block_has_the_outputs_and_gradients_of_the_literal_one(size):
    block = make_published_block(16).double()
    x = torch.randn(2, 16, *size, dtype=torch.float64, requires_grad=True)
    probe = torch.randn_like(x)

    def run(module):
        refined, offsets = module(x)
        assert offsets.abs().max() > 4.5
        return refined, *torch.autograd.grad((refined * probe).sum(), [x, *block.parameters()])

    for folded, literal in zip(run(block), run(ReferenceBlock(block)), strict=True):
        assert literal.abs().max() > 0
        assert (folded - literal).norm() < 1e-9 * literal.norm()


def test_the_block_learns_in_bf16_what_it_learns_in_f32():
    block = make_published_block(16)
    x = torch.randn(3, 16, 32, 32)
    torch.nn.init.zeros_(block.offsets.weight)  # or rounding would move some samples into other pixels

    def compute_gradients(bf16):
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = block(x)[0].float().square().sum()
        return torch.autograd.grad(loss, [*block.branches.parameters(), block.offsets.weight])

    for rounded, exact in zip(compute_gradients(True), compute_gradients(False), strict=True):
        assert (rounded - exact).norm() < 0.05 * exact.norm()


def test_storing_the_folded_kernels_changes_nothing():
    block = make_published_block(16)
    x = torch.randn(1, 16, 32, 32)
    folded = copy.deepcopy(block)
    folded.fold()
    torch.testing.assert_close(folded(x), block(x))


def test_a_new_residual_block_has_zero_output_and_does_not_change_the_logits():
    network = AduraNet(3, evidence_count=2, block=False).eval()
    images = torch.rand(1, 1, 64, 64) * 255
    before = network(images).logits
    network.add_block(residual=True)
    torch.testing.assert_close(network(images).logits, before)
    assert not network(images).block_maps.any()


class BlockNetwork(torch.nn.Module):
    def __init__(self, block):
        super().__init__()
        self.stem = torch.nn.Conv2d(1, 16, 3, padding=1)
        self.block = block

    def forward(self, images):
        return {"refined": 20 * self.block(self.stem(images / 64 - 2))[0]}


@pytest.mark.parametrize(("custom_op", "operator"), [(False, ("", "DeformConv")), (True, ("demur", "DeformConv3x3"))])
def test_both_export_forms_match_the_literal_block_with_large_offsets_on_both_runtimes(custom_op, operator):
    network = BlockNetwork(ReferenceBlock(make_published_block(16)))
    images = np.random.default_rng(0).integers(256, size=(3, 1, 32, 48), dtype=np.uint8)
    expected = network(torch.tensor(images).float())["refined"].detach().numpy()
    network.block = network.block.block
    network.block.fold()

    model = onnx_export.to_onnx(network, (32, 48), custom_op=custom_op)

    parsed = onnx.load_from_string(model)
    onnx.checker.check_model(parsed, full_check=True)
    assert [(node.domain, node.op_type) for node in parsed.graph.node if "Deform" in node.op_type] == [operator] * 4
    assert b"block.py" not in model.replace(b"block.pyramid", b"")  # no stack trace, and so no path
    tolerance = 0.005 * abs(expected).max()  # the weights are stored as fp16
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    np.testing.assert_allclose(session.run(None, {"pixels": images.astype(np.float32)})[0], expected, atol=tolerance)
    np.testing.assert_allclose(
        open_engine(model, (32, 48), Device.CPU).run(images[0, 0])["refined"], expected[0], atol=tolerance
    )


def test_each_block_of_an_ensemble_keeps_its_own_offsets_on_the_cpu():
    class TwoMembers(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.members = torch.nn.ModuleList(BlockNetwork(make_published_block(16)) for _ in range(2))

        def forward(self, images):
            return {"first": self.members[0](images)["refined"], "second": self.members[1](255 - images)["refined"]}

    network = TwoMembers()
    image = np.random.default_rng(0).integers(256, size=(32, 32), dtype=np.uint8)
    for member in network.members:
        member.block.fold()
    actual = open_engine(onnx_export.to_onnx(network, (32, 32)), (32, 32), Device.CPU).run(image)
    for name, expected in network(torch.tensor(image).float()[None, None]).items():
        np.testing.assert_allclose(actual[name], expected[0].detach(), atol=0.005 * expected.abs().max().item())


def test_export_fails_when_the_file_differs_from_pytorch():
    class ExportMismatch(torch.nn.Module):
        def forward(self, images):
            return {"logits": images.mean((2, 3)) * (1.01 if torch.onnx.is_in_onnx_export() else 1)}

    with pytest.raises(onnx_export.ExportError, match="logits"):
        onnx_export.to_onnx(ExportMismatch(), (8, 8))


def test_an_ensemble_of_all_three_densenets_averages_its_logits_and_explains_them_by_its_maps():
    members = [AduraNet(3, backbone=f"densenet{depth}", evidence_count=2, block=False) for depth in (121, 161, 201)]
    assert [member.add_block(residual=False).offsets.in_channels for member in members] == [64, 96, 64]
    images = torch.rand(1, 1, 64, 64) * 255
    with torch.no_grad():
        outputs = Ensemble(members).eval()(images)
        torch.testing.assert_close(outputs["logits"], sum(member(images).logits for member in members) / 3)
        bias = sum(member.classifier.bias for member in members) / 3
    torch.testing.assert_close(outputs["maps"].mean((2, 3)) + bias, outputs["logits"], atol=1e-4, rtol=1e-4)
    assert (outputs["evidence"].shape, outputs["features"].shape) == ((1, 2, 2), (1, 1024 + 2208 + 1920))


def test_pooling_before_each_transitions_convolution_gives_timms_features(seeded_timm_weights):
    network = AduraNet(3, evidence_count=2, block=False, pretrained=True).eval()
    plain = timm.create_model("densenet121", True, in_chans=1)
    images = torch.rand(1, 1, 72, 72) * 255
    expected = plain.eval().forward_features(standardise_images(images))
    torch.testing.assert_close(network(images).feature_maps, expected, atol=1e-3, rtol=1e-3)


def test_a_network_with_its_teachers_weights_gives_the_teachers_logits(seeded_timm_weights):
    teacher = Teacher("densenet121", 3, 64).eval()
    network = AduraNet(3, evidence_count=2, block=False)
    network.load_teacher_weights(teacher)
    images = torch.rand(1, 1, 64, 64) * 255
    torch.testing.assert_close(network.eval()(images).logits, teacher(images))
