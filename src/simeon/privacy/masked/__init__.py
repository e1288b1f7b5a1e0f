"""The `masked` mode: secure aggregation after Bonawitz et al. (2017) and Bell et al. (2020).

docs/protocols.md has the steps, and the argument for them.
"""
