"""The base of everything that users set in a file."""

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    """A frozen table of settings. It refuses unknown keys, values of the wrong type, NaN and infinities."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)
