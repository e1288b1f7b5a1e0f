"""Find the tensors of a network that training leaves alone."""

import copy
import logging
from collections.abc import Iterator

import torch
from torch import nn

from simeon.arrays.entries import is_copy, is_trainable
from simeon.tasks.classifiers.networks import weights_of

_log = logging.getLogger(__name__)
_STEPS = 3
_BATCH = 4


def frozen_tensors(network: nn.Module, shape: tuple[int, ...], buffers: bool = True) -> frozenset[str]:
    """The names of the frozen parameters and the buffers that no training step writes to.

    A copy of the network is tried on random inputs of that shape, so the answer depends on no record.
    """
    state = network.state_dict(keep_vars=True)
    names = {name for name, array in weights_of(network).items() if buffers and is_trainable(array)}
    names |= {name for name, entry in state.items() if isinstance(entry, nn.Parameter)}
    names -= {name for name in names if state[name].requires_grad}
    if names:
        trial = copy.deepcopy(network).cpu()
        trial.train()
        names -= set(_running_statistics(trial))
    if names:
        names -= _written(trial, names, shape)
    return frozenset(names)


def _running_statistics(network: nn.Module) -> Iterator[str]:
    """They are written whenever their layer runs, and a trial may not reach every layer."""
    for prefix, layer in network.named_modules(remove_duplicate=False):
        if layer.training and getattr(layer, "track_running_stats", False):
            yield from (name for name, _ in layer.named_buffers(prefix, recurse=False))


def _written(network: nn.Module, names: set[str], shape: tuple[int, ...]) -> set[str]:
    """Those of the tensors that a few steps replace or write to, even with the values that they had."""
    tensors = network.state_dict(keep_vars=True)
    versions = {name: tensors[name]._version for name in names}
    values = weights_of(network)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        try:
            for _ in range(_STEPS):
                network(torch.rand(_BATCH, *shape)).sum().backward()
        except Exception as error:  # the user's network may insist on inputs like its own
            _log.warning("the network fails on random inputs (%r), so all its buffers are federated", error)
            return names & dict(network.named_buffers(remove_duplicate=False)).keys()
    later_tensors = network.state_dict(keep_vars=True)
    later_values = weights_of(network)
    return {
        name
        for name in names
        if later_tensors[name] is not tensors[name]
        or tensors[name]._version != versions[name]
        or not is_copy(later_values[name], values[name])
    }
