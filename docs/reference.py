"""Write docs/reference.md from the docstrings: `python docs/reference.py`."""

import importlib
import inspect
import re
from functools import cached_property
from pathlib import Path

import griffe

PAGE = Path(__file__).with_suffix(".md")
MODULES = "simeon", "simeon.privacy", "simeon.flower", "simeon.rules", "simeon.attacks"
# Users are handed objects of these classes, and never import them.
HANDED = {"simeon": ["simeon.federation.record:Round", "simeon.privacy.dp.records:RecordPrivacy"]}
HEADINGS = {"parameters": "Arguments", "attributes": "Attributes", "raises": "Raises", "returns": "Returns"}


def prose(text):
    """Return docstring text as Markdown, with its interactive examples fenced."""
    return re.sub(r"(?ms)^(>>> .*?)(?=\n\n|\Z)", r"```pycon\n\1\n```", text)


def sections(docstring):
    """Yield the Markdown of each section of a Google-style docstring."""
    for section in griffe.Docstring(docstring).parse("google", warnings=False):
        kind = section.kind.value
        if kind == "text":
            yield prose(section.value)
        elif kind == "examples":
            yield from (prose(text) for _, text in section.value)
        elif kind in ("returns", "yields"):
            yield f"{kind.capitalize()}: " + " ".join(
                item.description.replace("\n", " ") for item in section.value
            )
        elif kind in HEADINGS:
            rows = [f"| {HEADINGS[kind]} | |", "|---|---|"]
            for item in section.value:
                name = item.annotation if kind == "raises" else item.name
                description = item.description.replace("\n", " ").replace("|", r"\|")
                rows.append(f"| `{name}` | {description} |")
            yield "\n".join(rows)
        else:
            raise ValueError(f"the reference cannot show a section of the kind {kind!r}")


def signature(name, function):
    """Return a call's name, parameters and plain defaults."""
    shown = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name == "self":
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and not any(part.startswith("*") for part in shown):
            shown.append("*")
        text = str(parameter.replace(annotation=parameter.empty, default=parameter.empty))
        if parameter.default is not parameter.empty:
            plain = isinstance(parameter.default, str | int | float | tuple | None)
            text += f"={parameter.default!r}" if plain else "=…"
        shown.append(text)
    return f"{name}({', '.join(shown)})"


def entry(name, thing):
    """Yield the Markdown for one public class or function."""
    yield f"### {name}"
    is_error = inspect.isclass(thing) and issubclass(thing, Exception)
    if not is_error and not inspect.isabstract(thing):
        yield f"`{signature(name, thing)}`"
    yield from sections(inspect.getdoc(thing))
    for member_name, member in vars(thing).items() if inspect.isclass(thing) else ():
        if member_name.startswith(("_", "model_")):  # the latter are pydantic's
            continue
        if isinstance(member, property | cached_property):
            yield f"#### `{member_name}`"
        elif inspect.isroutine(member):
            yield f"#### `{signature(member_name, getattr(thing, member_name))}`"
        else:
            continue
        yield from sections(inspect.getdoc(getattr(thing, member_name)))


def page():
    """Return the whole reference."""
    parts = ["# Reference", "`python docs/reference.py` builds this page from the docstrings."]
    parts.append(" · ".join(f"[`{name}`](#{name.replace('.', '')})" for name in MODULES))
    for module_name in MODULES:
        module = importlib.import_module(module_name)
        things = {name: getattr(module, name) for name in module.__all__}
        for reference in HANDED.get(module_name, []):
            home, name = reference.split(":")
            things[name] = getattr(importlib.import_module(home), name)
        parts += [f"## {module_name}", *sections(inspect.getdoc(module))]
        for name, thing in things.items():
            if inspect.isclass(thing) or inspect.isfunction(thing):
                parts += entry(name, thing)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
