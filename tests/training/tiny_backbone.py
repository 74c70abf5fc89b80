"""Tiny timm backbones with random weights, so that the recipe tests are fast and download nothing."""

from dataclasses import replace

from timm.models import DenseNet, ResNet, VisionTransformer, register_model
from timm.models.resnet import BasicBlock

from demur_training.chest.steps import BuildNetworks, TrainTeacher

TINY_BACKBONE = "densenet_tiny"


@register_model
def densenet_tiny(in_chans=3, num_classes=1000, **_):
    return DenseNet(block_config=(2, 2, 2, 2), in_chans=in_chans, num_classes=num_classes)


@register_model
def resnet_tiny(in_chans=3, num_classes=1000, **_):
    return ResNet(BasicBlock, (1, 1, 1, 1), channels=(16,) * 4, in_chans=in_chans, num_classes=num_classes)


@register_model
def vit_tiny_for_tests(in_chans=3, num_classes=1000, dynamic_img_size=False, dynamic_img_pad=False, **_):
    return VisionTransformer(
        56,
        14,
        in_chans,
        num_classes,
        embed_dim=16,
        depth=1,
        num_heads=2,
        dynamic_img_size=dynamic_img_size,
        dynamic_img_pad=dynamic_img_pad,
    )


def use_tiny_backbone(recipe):
    """Return `recipe` with tiny backbones in place of DenseNet-121 and of any other teacher."""

    def replace_backbone(step):
        if isinstance(step, BuildNetworks):
            return replace(step, backbones=(TINY_BACKBONE,))
        if isinstance(step, TrainTeacher):
            return replace(step, backbone=TINY_BACKBONE if step.backbone == "densenet121" else "resnet_tiny")
        return step

    return replace(recipe, steps=tuple(map(replace_backbone, recipe.steps)))
