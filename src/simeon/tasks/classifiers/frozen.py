"""Find the tensors of a network that training leaves alone."""

import copy
import logging

import torch
from torch import nn

from simeon.arrays.entries import is_copy, is_trainable
from simeon.arrays.tensors import as_array
from simeon.arrays.torch_internals import write_count
from simeon.tasks.classifiers.networks import weights_of

_log = logging.getLogger(__name__)
_TRIAL_STEPS = 3
_TRIAL_BATCH = 4


def frozen_tensors(network: nn.Module, shape: tuple[int, ...], buffers: bool = True) -> frozenset[str]:
    """Return the names of the tensors that have no gradient, and that no training step writes to.

    They are parameters and, with `buffers`, floating-point buffers too. A copy of the network is tried on
    random inputs of that shape, so the answer depends on no record.
    """
    candidates = set()
    for name, entry in network.state_dict(keep_vars=True).items():
        if not torch.is_tensor(entry) or entry.requires_grad:
            continue
        if isinstance(entry, nn.Parameter) or (buffers and is_trainable(as_array(name, entry))):
            candidates.add(name)
    if not candidates:
        return frozenset()
    trial_network = copy.deepcopy(network).cpu()
    trial_network.train()
    parameters = trial_network.named_parameters(remove_duplicate=False)
    candidates -= {name for name, parameter in parameters if parameter.requires_grad}  # train() may thaw some
    candidates -= _running_statistics(trial_network)
    if candidates:
        candidates -= _written_in_training(trial_network, candidates, shape)
    return frozenset(candidates)


def _running_statistics(network: nn.Module) -> set[str]:
    """Return the buffers that are written whenever their layer runs, as a trial may not reach every layer."""
    names: set[str] = set()
    for prefix, layer in network.named_modules(remove_duplicate=False):
        if layer.training and getattr(layer, "track_running_stats", False):
            names.update(name for name, _ in layer.named_buffers(prefix, recurse=False))
    return names


def _written_in_training(network: nn.Module, names: set[str], shape: tuple[int, ...]) -> set[str]:
    """Return those of the tensors that a few steps replace or write to, even with the values they had."""
    tensors = network.state_dict(keep_vars=True)
    write_counts = {name: write_count(tensors[name]) for name in names}
    values = weights_of(network)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        try:
            for _ in range(_TRIAL_STEPS):
                network(torch.rand(_TRIAL_BATCH, *shape)).sum().backward()
        except Exception as error:  # the user's network may insist on inputs like its own
            _log.warning("the network fails on random inputs (%r), so all its buffers are federated", error)
            return names & dict(network.named_buffers(remove_duplicate=False)).keys()
    later_tensors = network.state_dict(keep_vars=True)
    later_values = weights_of(network)
    return {
        name
        for name in names
        if later_tensors[name] is not tensors[name]
        or write_count(tensors[name]) != write_counts[name]
        or not is_copy(later_values[name], values[name])
    }
