"""Check a table of settings against a schema, with errors that name the key."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from simeon.errors import SettingError, unknown

T = TypeVar("T", bound=BaseModel)

_MAX_ERRORS = 20  # that one message reports


def validate(schema: type[T], table: Mapping[str, Any], source: object) -> T:
    """Return a table as an instance of the schema.

    Raises a SettingError that begins with `source`, such as the file's path, and has a line for each key
    that is wrong.
    """
    try:
        return schema.model_validate(table)
    except ValidationError as invalid:
        problems: dict[str, str] = {}
        for error in invalid.errors()[:_MAX_ERRORS]:
            problems.setdefault(_dotted_key(table, error["loc"]), _describe(schema, error))
        lines = [f"{key}: {problem}" if key else problem for key, problem in problems.items()]
        raise SettingError(f"{source}: " + "\n  ".join(lines)) from None


def _dotted_key(table: Any, location: Iterable[Any]) -> str:
    """Return the key as the file has it. Pydantic's location also names the branches of unions."""
    parts = []
    for part in location:
        is_key = isinstance(table, dict) and part in table
        is_index = isinstance(table, list) and part in range(len(table))
        if is_key or is_index:
            parts.append(str(part))
            table = table[part]
    return ".".join(parts)


def _describe(schema: type[BaseModel], error: Any) -> str:
    """Return one of pydantic's errors in words for whoever wrote the file."""
    location = error["loc"]
    context = error.get("ctx")
    match error["type"]:
        case "extra_forbidden":
            return unknown("key", location[-1], _allowed_keys(schema, location[:-1]))
        case "union_tag_invalid":
            known_names = context["expected_tags"].replace("'", "").split(", ")
            return unknown("name", context["tag"], known_names)
        case "missing":
            return f"it needs the key {location[-1]!r}"
        case "union_tag_not_found":
            return "it needs the key 'name'"
        case "value_error":
            return str(context["error"])
        case "model_type":
            return f"it should be a table, not {error['input']!r:.60}"
    requirement = error["msg"].replace("Input", "it")
    return f"{requirement}, not {error['input']!r:.60}"


def _allowed_keys(schema: type[BaseModel], location: Iterable[Any]) -> list[str]:
    """Return the keys that are allowed at one of pydantic's locations.

    Each part of a location is a field's name, the name of a union's branch, or an index, which is skipped.
    """
    models = [schema]
    for part in location:
        field_models: list[type[BaseModel]] = []
        branch_models = []
        for model in models:
            fields = model.model_fields
            if part in fields:
                field_models += _models_in(fields[part].annotation)
            if "name" in fields and fields["name"].default == part:
                branch_models.append(model)
        if field_models:
            models = field_models
        elif branch_models:
            models = branch_models
    return list(models[0].model_fields)


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    """Yield the pydantic models in a type annotation, at any depth."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)
