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


def has_hooks(module: Any) -> bool:
    """Return whether any hook runs before or after a module's forward or backward pass."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def script_attributes(module: Any) -> dict[str, Any]:
    """Return a TorchScript module's own parameters, buffers and other attributes, which `vars` misses."""
    import torch

    attributes = vars(torch._C)["_jit_debug_module_iterators"](module._c)["named_attributes"]
    return {name: value for name, value in attributes if not isinstance(value, torch.ScriptModule)}


def set_script_attribute(module: Any, name: str, value: object) -> None:
    """Set one of a module's `script_attributes`."""
    module._c.setattr(name, value)


def copy_on_write(tensor: Any) -> Any:
    """Return a detached copy that shares the tensor's memory until either is written to, in any way.

    A tensor whose memory torch does not own, as when it is NumPy's, is copied at once.
    """
    import torch

    try:
        return torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return tensor.detach().clone()


def share_memory(first: Any, second: Any) -> bool:
    """Return whether a tensor and its `copy_on_write` are still one. `data_ptr` would part them."""
    import torch

    address = vars(torch._C)["_data_address"]
    return first.layout is torch.strided and bool(address(first) == address(second))
