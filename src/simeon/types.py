"""Names for the types that every package uses."""

from collections.abc import Hashable
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]
ClientId: TypeAlias = Hashable
Model: TypeAlias = Any
"""An array, a tensor, a list of them, or a state dict."""
