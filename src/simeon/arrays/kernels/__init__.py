"""The passes over the n×d data: Gram matrix, weighted sum and order statistics.

`base.Rows` is their one interface, which `cpu` and `cuda` implement. The other modules serve the CPU.
"""
