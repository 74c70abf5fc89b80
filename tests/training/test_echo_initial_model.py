"""The initial weights of a grading network."""

from urllib.error import URLError

import pytest
import torch
from torchvision.models.video import r2plus1d_18

from demur.bundles.loading import get_shipped_models_directory
from demur.errors import BundleError
from demur_training.echo.initial_model import load_initial_model
from demur_training.echo.model.network import EchoNet
from demur_training.echo.recipes import ECHO_RECIPES


@pytest.fixture(scope="module")
def reference():
    return r2plus1d_18(num_classes=7).eval()


def assert_same_features(start, reference):
    network = EchoNet("r2plus1d_18", 3).eval()
    clip = torch.rand(1, 3, 4, 32, 32)
    start.load_into(network, ("a", "b", "c"), knows_views=False)
    torch.testing.assert_close(reference.fc(network.body(clip).mean((2, 3, 4))), reference(clip))


def test_init_takes_torchvision_shaped_weights_as_data_parallel_saves_them(reference, tmp_path):
    torch.save({"epoch": 3, "state_dict": torch.nn.DataParallel(reference).state_dict()}, tmp_path / "other.pt")
    assert_same_features(load_initial_model(tmp_path / "other.pt", ECHO_RECIPES["paper"]), reference)
    with pytest.raises(BundleError, match=r"nor the weights of resnet18: it has no conv1\.weight"):
        load_initial_model(tmp_path / "other.pt", ECHO_RECIPES["stills"])


def test_the_paper_recipe_takes_kinetics_weights_or_explains_a_failed_download(reference, tmp_path, monkeypatch):
    """The download function is mocked, so the test uses no network."""

    def fail_download(*_, **__):
        raise URLError("no network")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", fail_download)
    with pytest.raises(BundleError, match=r"r2plus1d_18-91a641e6\.pth cannot be downloaded.*--init.*--no-pretrained"):
        load_initial_model(None, ECHO_RECIPES["paper"])
    assert (
        load_initial_model(None, ECHO_RECIPES["paper"].apply_overrides(None, None, None, None, download=False)) is None
    )
    monkeypatch.setattr(
        torch.hub, "download_url_to_file", lambda _, to, *__, **___: torch.save(reference.state_dict(), to)
    )
    assert_same_features(load_initial_model(None, ECHO_RECIPES["paper"]), reference)


def test_a_bundle_initialises_the_head_by_class_name():
    start = load_initial_model(get_shipped_models_directory() / "echo", ECHO_RECIPES["small"])
    network = EchoNet("r2plus1d_small", 3)
    start.load_into(network, ("normal", "significant"), knows_views=True)
    torch.testing.assert_close(network.head.weight, start.weights["head.weight"][[0, 2, 3]])
    with pytest.raises(BundleError, match="this --recipe trains the network resnet_small"):
        load_initial_model(get_shipped_models_directory() / "echo", ECHO_RECIPES["stills-small"])
