"""Prunes a trained DenseNet's bottlenecks, which hold most of its arithmetic. Other maps keep their channels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from demur_training.chest.model.network import AduraNet

_RIDGE = 1e-4  # relative to a layer's mean second moment; dead channels would make the matrix singular
_BATCH_SIZE = 16


@torch.no_grad()
def prune_bottlenecks(network: AduraNet, widths: Sequence[int], images: Tensor) -> None:
    """Reduce the bottlenecks of each dense block to its channel count in `widths`, in place.

    Each removed channel is replaced by its linear prediction from the remaining ones, estimated on `images`.
    """
    moments = _compute_second_moments(network.eval(), images)
    originals = [(layer.conv1, layer.norm2, layer.conv2) for layer in network.get_dense_layers()]
    network.replace_bottlenecks(widths)
    for layer, (conv1, norm2, conv2), moment in zip(network.get_dense_layers(), originals, moments, strict=True):
        kernel = conv2.weight.permute(0, 2, 3, 1).flatten(0, 2)  # (outputs * taps, channels)
        is_kept, kernel = _remove_channels(kernel.double().cpu(), moment, layer.conv1.out_channels)
        layer.conv1.weight.copy_(conv1.weight[is_kept])
        layer.norm2.load_state_dict({name: value[is_kept] for name, value in norm2.state_dict().items() if value.ndim})
        layer.conv2.weight.copy_(kernel.unflatten(0, (-1, 3, 3)).permute(0, 3, 1, 2))
    network.to(images.device).eval()


def _compute_second_moments(network: AduraNet, images: Tensor) -> list[Tensor]:
    """Return the (channels, channels) second moments of each dense layer's bottleneck activations."""
    moments: dict[nn.Module, Tensor] = {}

    def accumulate(norm: nn.Module, _: Any, maps: Tensor) -> None:
        pixels = maps.transpose(0, 1).flatten(1)
        moments[norm] = moments.get(norm, 0) + (pixels @ pixels.T).double()

    hooks = [layer.norm2.register_forward_hook(accumulate) for layer in network.get_dense_layers()]
    for batch in images.split(_BATCH_SIZE):
        network(batch)
    for hook in hooks:
        hook.remove()
    return [moment.cpu() for moment in moments.values()]


def _remove_channels(kernel: Tensor, moment: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Return a mask of the `width` channels to keep, and the kernel refitted on them.

    This is Optimal Brain Surgeon (Hassibi and Stork, 1993), applied to one channel at a time.
    """
    inverse = torch.linalg.inv(moment / moment.diag().mean().clamp(min=1e-30) + _RIDGE * torch.eye(len(moment)))
    is_kept = torch.ones(len(moment), dtype=torch.bool)
    for _ in range(len(moment) - width):
        saliency = torch.where(is_kept, kernel.square().sum(0) / inverse.diag(), torch.inf)
        channel = int(saliency.argmin())
        prediction = inverse[channel] / inverse[channel, channel]
        kernel = kernel - kernel[:, channel].outer(prediction)
        inverse = inverse - inverse[:, channel].outer(prediction)
        is_kept[channel] = False
    return is_kept, kernel[:, is_kept]
