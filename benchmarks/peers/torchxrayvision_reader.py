"""torchxrayvision's load, crop, resize and DenseNet-121 at 224 px, with random weights. As a program: PATH DEVICE."""

import sys

import torch
import torchxrayvision as xrv


def make_reader(device):
    model = xrv.models.DenseNet(weights=None).eval().to(device)
    crop = xrv.datasets.XRayCenterCrop()
    resize = xrv.datasets.XRayResizer(224)

    @torch.inference_mode()
    def read(path):
        return model(torch.from_numpy(resize(crop(xrv.utils.load_image(str(path)))))[None].to(device)).cpu()

    return read


if __name__ == "__main__":
    print(make_reader(sys.argv[2])(sys.argv[1]))
