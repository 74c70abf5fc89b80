"""Compares the torchxrayvision importer with the package, using seeded weights in its file formats."""

import os

import numpy as np
import pytest
import torch
import torchvision
import torchxrayvision as xrv

from demur import Predictor
from demur.bundles.loading import load_bundle
from demur.imaging.reader import read_image
from demur.inference.engine import Device
from demur.inference.factory import open_engine
from tests.importers.test_preprocessing import preprocess_with_torchxrayvision
from tests.samples import FINDINGS, encode_image, load_chest_pixels, read_public_file
from tests.servers import run_demur_train

CHEXPERT = "densenet121-res224-chex"
RESNET = "resnet50-res512-all"
pytestmark = pytest.mark.filterwarnings("ignore:Converting MONOCHROME1")


@pytest.fixture(autouse=True)
def _no_download(monkeypatch):
    monkeypatch.setattr(xrv.utils, "download", lambda *_: pytest.fail("torchxrayvision began a download"))


def get_weight_file_name(name):
    return xrv.models.model_urls[name]["weights_url"].rpartition("/")[2]


def build_seeded_weights(name):
    """Return the content of a published file: a pickled DenseNet, or a ResNet's state dict."""
    torch.manual_seed(0)
    if name == RESNET:
        network = torchvision.models.resnet50(num_classes=18)
        network.conv1 = torch.nn.Conv2d(1, 64, 7, 2, 3, bias=False)
    else:
        network = xrv.models.DenseNet()
    for layer in network.modules():  # one forward pass then sets realistic batch norm statistics
        layer.momentum = 1.0
    with torch.no_grad():
        network(
            torch.tensor(np.stack([load_chest_pixels()[:448:4, :448:4], load_chest_pixels()[50:274:2, :224:2]]))[
                :, None
            ]
            * 8.0
            - 1024
        )
    return network.state_dict() if name == RESNET else network


@pytest.mark.parametrize(
    ("name", "size", "untrained", "count"), [(CHEXPERT, 224, "mass", 11), (RESNET, 512, "lung_lesion", 16)]
)
def test_imported_model_matches_the_package_end_to_end(name, size, untrained, count, tmp_path, monkeypatch):
    monkeypatch.setattr(xrv.utils, "get_cache_dir", lambda: str(tmp_path))
    # The DenseNet is saved in the format of PyTorch before 1.6.
    torch.save(
        build_seeded_weights(name), tmp_path / get_weight_file_name(name), _use_new_zipfile_serialization=name == RESNET
    )
    source = ("--weights", tmp_path / get_weight_file_name(name)) if name == CHEXPERT else ("--weight-set", name)
    run_demur_train("import", "torchxrayvision", *source, "--out", tmp_path / "bundle")
    bundle = load_bundle(tmp_path / "bundle")
    reference = xrv.models.get_model(name)
    network = bundle.card.network
    reference.op_threshs = None
    assert (len(network.labels), untrained in network.labels, network.findings) == (count, False, FINDINGS[:5])
    names = [target.lower().replace(" ", "_").replace("effusion", "pleural_effusion") for target in reference.targets]

    with open_engine(bundle.model, (size, size), Device.CPU) as engine, torch.no_grad():
        for data in (encode_image(load_chest_pixels()[:400], "JPEG"), read_public_file("RG1_UNCR.dcm")):
            actual = engine.run(read_image(data, network.preparation).pixels)["logits"]
            expected = reference(torch.from_numpy(preprocess_with_torchxrayvision(data, tmp_path, size))[None])[
                0
            ].numpy()
            np.testing.assert_allclose(actual, expected[[*map(names.index, network.labels)]], atol=0.001)

    if name == CHEXPERT:
        with Predictor(tmp_path / "bundle", device="cpu") as predictor:
            (result,) = predictor.predict(encode_image(load_chest_pixels())).results
        assert {(verdict.reason, verdict.probability) for verdict in result.findings.values()} == {
            ("not_calibrated", None)
        }


@pytest.mark.parametrize(
    ("file", "options", "content", "cause"),
    [
        ("mine.pt", (), {}, "Give --weight-set"),
        ("mine.pt", ("--weight-set", "vgg"), {}, "There is no weight set vgg"),
        (get_weight_file_name(CHEXPERT), ("--weight-set", RESNET), {}, f"is the file of {CHEXPERT}"),
        ("mine.pt", ("--weight-set", CHEXPERT), torch.nn.Linear(1, 1), "features.conv0.weight"),
    ],
)
def test_file_of_another_weight_set_is_rejected(file, options, content, cause, tmp_path):
    torch.save(content, tmp_path / file)
    command = ("import", "torchxrayvision", "--weights", tmp_path / file, *options, "--out", tmp_path / "out")
    assert cause in run_demur_train(*command, succeeds=False)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("uses_zip_format", [True, False])
def test_weight_file_cannot_call_a_function(uses_zip_format, tmp_path):
    class DirectoryMaker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    network = torch.nn.Linear(1, 1)
    network.note = DirectoryMaker()
    path = tmp_path / get_weight_file_name(CHEXPERT)
    torch.save(network, path, _use_new_zipfile_serialization=uses_zip_format)

    output = run_demur_train("import", "torchxrayvision", "--weights", path, "--out", tmp_path / "out", succeeds=False)

    assert "mkdir, which is no tensor or layer" in output
    assert list(tmp_path.iterdir()) == [path]
