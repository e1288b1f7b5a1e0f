"""Optional dependencies, imported only when they are used."""

import importlib
from typing import Any

from simeon.errors import SimeonError


def require(module: str, extra: str) -> Any:
    """Import a module, or say which extra brings what it lacks."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise SimeonError(
            f"this needs {error.name}, which comes with the extra simeon-fl[{extra}]"
        ) from error
