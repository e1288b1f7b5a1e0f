"""The passes over the n×d data: Gram matrix, weighted sum and order statistics."""
