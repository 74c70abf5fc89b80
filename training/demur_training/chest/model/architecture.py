"""The description of a chest network from which it can be rebuilt around stored weights."""

from dataclasses import dataclass

from demur_training.chest.model.block import FoldedPyramid
from demur_training.chest.model.network import AduraNet, Ensemble


@dataclass(frozen=True)
class Architecture:
    """The `architecture` of a chest model card. The field names are stored keys."""

    backbones: list[str]
    labels: int
    evidence_findings: int
    block: bool
    residual: bool
    block_channels: int | None = None  # None if the block covers all of the stem's channels
    widths: list[list[int]] | None = None  # each member's bottleneck widths; None keeps the backbone's

    @classmethod
    def from_ensemble(cls, ensemble: Ensemble) -> Architecture:
        first = ensemble.networks[0]
        block = first.block
        return cls(
            backbones=[network.backbone for network in ensemble.networks],
            labels=first.classifier.out_features,
            evidence_findings=first.evidence.out_features // 2 if first.evidence else 0,
            block=block is not None,
            residual=block is not None and block.residual,
            block_channels=block.channels if block and block.channels < first.stem_channels else None,
            widths=[network.widths for network in ensemble.networks],
        )

    def build(self) -> Ensemble:
        """Return the ensemble with random weights. Its blocks are folded, as stored weights always are."""
        networks = []
        for index, backbone in enumerate(self.backbones):
            network = AduraNet(self.labels, backbone=backbone, evidence_count=self.evidence_findings, block=False)
            if self.widths:
                network.replace_bottlenecks(self.widths[index])
            if self.block:
                block = network.add_block(residual=self.residual, channels=self.block_channels)
                block.pyramid = FoldedPyramid(block.channels)
            networks.append(network)
        return Ensemble(networks)
