"""Every private name of PyTorch that Simeon relies on, so that a new release can break only this module.

Importing this module does not import torch.
"""

from collections import OrderedDict
from typing import Any

EXTRA_STATE = "_extra_state"
"""How a state dict's key ends if it holds what a module's `get_extra_state` returned."""

PACKED_PARAMS = "_packed_params"
"""How a state dict's key ends if it holds the weights of a quantised layer."""


def is_batch_norm(module: object) -> bool:
    """Return whether a module is a batch normalisation layer of any kind, lazy and synchronised ones too."""
    from torch import nn

    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def write_count(tensor: Any) -> int:
    """Return a number that grows whenever torch changes the tensor in place.

    It misses writes that go through `tensor.data` or through a NumPy view.
    """
    return int(tensor._version)


def cpu_has_bfloat16() -> bool:
    """Return whether this CPU has instructions for bfloat16 arithmetic."""
    import torch

    return bool(torch.cpu._is_avx512_bf16_supported())


def copy_module_versions(source: Any, target: OrderedDict[Any, Any]) -> None:
    """Give one state dict the versions of modules that another records, as `load_state_dict` reads them."""
    if hasattr(source, "_metadata"):
        vars(target)["_metadata"] = source._metadata
