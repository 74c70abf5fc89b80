"""The values of `demur-train chest`'s enumerated options. This module does not import PyTorch."""

from enum import StrEnum


class ChestRecipeName(StrEnum):
    FINETUNE = "finetune"
    DISTIL = "distil"
    SLIM = "slim"
    PAPER = "paper"


class Backbone(StrEnum):
    DENSENET121 = "densenet121"
    DENSENET161 = "densenet161"
    DENSENET201 = "densenet201"


class Reduction(StrEnum):
    """How Eq. 7 reduces its squared errors: the paper sums them, and its authors' code takes their mean."""

    SUM = "sum"
    MEAN = "mean"
