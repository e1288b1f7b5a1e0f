"""Federations on one machine: data, networks, local training, simulation and sweeps."""
