import pytest

from demur import Predictor
from demur.bundles.loading import load_bundle
from demur_training.bundles.writer import write_bundle
from tests.training.site import HEADINGS

KNOWN_RULE = {"negative_below": 0.1, "positive_from": 0.6, "missed": 0.1, "evidence_layer": None, "evidence_scale": 100}


@pytest.fixture(scope="session")
def site_model(tmp_path_factory):
    """A predictor and its directory: the shipped chest network in f32, with known thresholds."""
    bundle = load_bundle("chest")
    directory = tmp_path_factory.mktemp("bundles") / "chest"
    calibration = bundle.card.calibration
    findings = calibration.findings | {
        name: calibration.findings[name].replace_fields(**KNOWN_RULE) for name in HEADINGS
    }
    effusion = findings["pleural_effusion"]  # the site's only radiograph scores high for it, and would always abstain
    findings["pleural_effusion"] = effusion.replace_fields(bias=effusion.bias - 1)
    card = bundle.card.replace_fields(calibration=calibration.replace_fields(findings=findings, parity=[]))
    write_bundle(directory, card, bundle.files, {}, False)
    with Predictor(directory, device="cpu", fingerprints=True) as predictor:
        yield predictor, directory


@pytest.fixture
def seeded_timm_weights(monkeypatch):
    """Replace timm's downloaded weights by seeded ones, with batch-norm statistics from random images."""
    import timm
    import torch

    create_model = timm.create_model

    def create_seeded_model(name, pretrained=False, **options):
        if not pretrained:
            return create_model(name, **options)
        model = create_model(name, **options)
        torch.manual_seed(0)
        for module in model.modules():
            if isinstance(module, torch.nn.Conv2d):
                torch.nn.init.kaiming_normal_(module.weight)
        torch.optim.swa_utils.update_bn([torch.randn(8, options.get("in_chans", 3), 64, 64)], model)
        return model

    monkeypatch.setattr(timm, "create_model", create_seeded_model)
