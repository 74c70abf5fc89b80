"""The view classifier as a part that an import or a training run adds to an echo bundle."""

from dataclasses import dataclass

from demur.schemas.model_card import VIEW_NETWORK, AuxiliaryNetwork, Card, get_auxiliary_file


@dataclass(frozen=True)
class ViewClassifier:
    spec: AuxiliaryNetwork
    model: bytes  # the ONNX file

    @property
    def files(self) -> dict[str, bytes]:
        """The files that it adds to a bundle, by name."""
        return {get_auxiliary_file(VIEW_NETWORK): self.model}

    def add_to_card[CardType: Card](self, card: CardType) -> CardType:
        """Return `card` with this classifier, in place of any that it had."""
        return card.model_validate({**dict(card), "auxiliary": {**card.auxiliary, VIEW_NETWORK: self.spec}})  # type: ignore[return-value]
