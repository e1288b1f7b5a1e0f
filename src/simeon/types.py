"""Names for the types that every package uses."""

from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]
NamedArrays: TypeAlias = Mapping[str, Array]
"""A model, or the tensors of a message, as NumPy arrays by name."""
ClientId: TypeAlias = Hashable
Model: TypeAlias = Any
"""An array, a tensor, a list of them, or a state dict."""
