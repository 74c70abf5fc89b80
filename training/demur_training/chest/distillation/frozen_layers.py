"""Runs a network's frozen first layers on the service's engine, which is faster than PyTorch on a CPU."""

import numpy as np
import torch
from torch import Tensor, nn

from demur.inference.engine import Device
from demur.inference.factory import open_engine
from demur_training.chest.model.network import AduraNet
from demur_training.engine.onnx_export import to_onnx


class _FirstLayers(nn.Module):
    """The stem, the deformable block and the first `layer_count` modules of the body, for ONNX export."""

    def __init__(self, network: AduraNet, layer_count: int) -> None:
        super().__init__()
        self.network = network
        self.layer_count = layer_count

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        maps, _, _ = self.network.run_stem_and_block(images)
        return {"maps": self.network.body[: self.layer_count](maps)}


class FrozenLayers:
    """Freezes `network` up to the end of its first `dense_block_count` dense blocks, for inputs of `size`."""

    def __init__(self, network: AduraNet, dense_block_count: int, size: int) -> None:
        layer_count = 2 * dense_block_count  # a transition follows each dense block
        for module in (network.stem, network.block, network.body[:layer_count]):
            if module is not None:
                module.requires_grad_(False)
        self._trained_layers = network.body[layer_count:]
        self._engine = open_engine(to_onnx(_FirstLayers(network, layer_count), (size, size)), (size, size), Device.CPU)

    def compute_feature_maps(self, images: Tensor) -> Tensor:
        """Return the network's final maps for `images`. Only the layers after the frozen ones get gradients."""
        futures = [self._engine.submit(image[0].numpy()) for image in images.cpu()]
        maps = torch.from_numpy(np.stack([future.result()["maps"] for future in futures])).to(images.device)
        feature_maps: Tensor = self._trained_layers(maps.contiguous(memory_format=torch.channels_last))
        return feature_maps

    def close(self) -> None:
        self._engine.close()
