"""Refits the evidence head on a trained network's logits."""

import torch
from rich.progress import track
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from demur_training.chest.images import RadiographDataset
from demur_training.chest.model.losses import compute_dirichlet_loss
from demur_training.chest.model.network import INITIAL_EVIDENCE_BIAS, AduraNet
from demur_training.engine.trainer import has_bf16

_STEP_COUNT = 300
_LEARNING_RATE = 0.2


@torch.no_grad()
def predict_logits(network: AduraNet, dataset: RadiographDataset) -> Tensor:
    """Return the (images, labels) logits without augmentation, on the CPU."""
    device = network.classifier.weight.device
    loader: DataLoader[tuple[Tensor, int]] = DataLoader(dataset, batch_size=8)  # type: ignore[arg-type]
    logits = []
    with torch.autocast(device.type, torch.bfloat16, enabled=has_bf16(device.type == "cuda")):
        for pixels, _ in track(loader, "Scoring images", transient=True):
            logits.append(network.eval()(pixels.to(device).float()).logits)
    return torch.cat(logits).cpu()


def refit_evidence_head(
    head: nn.Linear, classifier: nn.Linear, logits: Tensor, labels: Tensor, finding_mask: Tensor, lambda_unc: float
) -> None:
    """Minimise Eq. 5, and replace the rows of `head` for the findings in `finding_mask`.

    The new rows are linear combinations of the classifier's. Rows fitted freely on all features overfit, and the gate
    then abstains on clear negatives.
    """
    mean = logits.mean(0)
    std = logits.std(0) + 0.01
    standardised = (logits - mean) / std
    weight = torch.zeros(head.out_features, len(mean), requires_grad=True)
    bias = torch.full((head.out_features,), INITIAL_EVIDENCE_BIAS, requires_grad=True)
    optimizer = torch.optim.Adam([weight, bias], _LEARNING_RATE)
    for _ in range(_STEP_COUNT):
        optimizer.zero_grad()
        evidence = F.softplus(F.linear(standardised, weight, bias)).unflatten(1, (-1, 2))
        compute_dirichlet_loss(evidence, labels, lambda_unc).backward()
        optimizer.step()
    row_mask = finding_mask.repeat_interleave(2)
    with torch.no_grad():
        coefficients = weight / std
        head.weight[row_mask] = (coefficients @ classifier.weight.cpu())[row_mask].to(head.weight)
        head.bias[row_mask] = (bias + coefficients @ (classifier.bias.cpu() - mean))[row_mask].to(head.bias)
