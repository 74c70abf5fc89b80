"""Extracts the weights of a pickled `nn.Module` without running code from the file.

`torch.load(weights_only=True)` does not read the format of PyTorch before 1.6, which published files still have.
"""

import io
import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from demur.errors import BundleError
from demur_training.engine.torch_files import validate_torch_file

# A class from these packages is never imported: an inert namespace receives its attributes.
_LAYER_PACKAGES = ("torch.nn.modules.", "torch.nn.backends.", "torchvision.models.", "torchxrayvision.models.")
_ALLOWED_GLOBALS = {
    "collections.OrderedDict",
    "builtins.set",
    "__builtin__.set",
    "torch._utils._rebuild_tensor_v2",
    "torch._utils._rebuild_parameter",
}


class _ForbiddenGlobalError(pickle.UnpicklingError):
    """The pickle refers to a class or function that is not on the allow-list."""


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module_name: str, name: str) -> Any:
        qualified_name = f"{module_name}.{name}"
        if qualified_name in _ALLOWED_GLOBALS:
            return super().find_class(module_name, name)
        if qualified_name.startswith(_LAYER_PACKAGES):
            return SimpleNamespace
        raise _ForbiddenGlobalError(qualified_name)


_RESTRICTED_PICKLE_MODULE = SimpleNamespace(
    __name__=__name__,
    Unpickler=_RestrictedUnpickler,
    load=lambda file, **options: _RestrictedUnpickler(file, **options).load(),
)


def read_module_weights(path: Path) -> Mapping[str, Any]:
    """Return the state dict of the module, or the state dict, that `torch.save` wrote to `path`."""
    validate_torch_file(path)
    try:
        with warnings.catch_warnings(action="ignore"):  # the old format compares each class's source code
            stream = io.BytesIO(path.read_bytes())  # for a real file, PyTorch would first try to extract it as a tar
            content = torch.load(stream, "cpu", _RESTRICTED_PICKLE_MODULE, weights_only=False)
        return content if isinstance(content, Mapping) else _collect_weights(content, "")
    except _ForbiddenGlobalError as error:
        raise BundleError(f"{path} was not loaded: it refers to {error}, which is no tensor or layer.") from error
    except Exception as error:  # the unpickler's exception type depends on the corrupt byte
        raise BundleError(f"{path} cannot be read: it is damaged, or holds no network.") from error


def _collect_weights(module: SimpleNamespace, prefix: str) -> dict[str, Any]:
    """Return the parameters and buffers of `module` and its submodules, under the keys of `state_dict`."""
    tensors = {**module._parameters, **module._buffers}
    weights = {prefix + name: tensor.detach() for name, tensor in tensors.items() if tensor is not None}
    for name, submodule in module._modules.items():
        weights |= _collect_weights(submodule, f"{prefix}{name}.")
    return weights
