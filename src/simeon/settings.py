"""The base of everything that users set in a file."""

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    """Frozen, with no unknown keys and no silent conversions."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)
