"""Optional dependencies, imported only when they are used."""

import importlib
from typing import Any

from simeon.errors import SimeonError


def require(module: str, extra: str) -> Any:
    """Import a module and return it. Raises SimeonError, naming the extra to install, if it needs that."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise SimeonError(
            f"this needs {error.name}, which comes with the extra simeon-fl[{extra}]"
        ) from error
