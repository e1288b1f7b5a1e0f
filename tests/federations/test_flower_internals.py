"""Only two modules may use Flower's private names, so that an upgrade has only those to check."""

import ast
import re
from pathlib import Path

import flwr
import pytest

import simeon

SOURCE = Path(simeon.__file__).parent
ALLOWED = {"deployment/runtime.py", "integrations/flower/internals.py"}
UNSTABLE_MODULE = re.compile(
    r"flwr\.(cli|proto|supercore|superlink|supernode)\b|flwr\..*\b(_|strategy_utils)"
)


@pytest.fixture(scope="module")
def private_attributes():
    """Return the private names that Flower's source defines."""
    names = set()
    for path in Path(flwr.__file__).parent.rglob("*.py"):
        names.update(re.findall(r"(?:self\.|def |\")(_[a-z]\w+)", path.read_text(encoding="utf-8")))
    return names


def private_uses(source, private_attributes):
    """Return what this source uses of Flower's unstable modules and private attributes."""
    uses = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=aliases):
                uses += [alias.name for alias in aliases if UNSTABLE_MODULE.match(alias.name)]
            case ast.ImportFrom(module=module, names=aliases):
                names = [f"{module}.{alias.name}" for alias in aliases]
                uses += filter(UNSTABLE_MODULE.match, names)
            case ast.Call(func=ast.Name(id="vars"), args=[ast.Attribute(attr="metadata")]):
                uses.append("vars(metadata)")
            case ast.Attribute(attr=name) | ast.Constant(value=str(name)) if name in private_attributes:
                # A name that this module defines for itself may happen to be one of Flower's too.
                is_defined_here = re.search(rf"(def |self\.){name}\b", source)
                if not is_defined_here:
                    uses.append(name)
    return uses


@pytest.mark.parametrize(
    "source",
    [
        "import flwr.proto.node_pb2",
        "from flwr import supercore",
        "from flwr.superlink.grid import HttpGrid",
        "from flwr.app.message import _private",
        "vars(message.metadata).clear()",
        "grid._retry_invoker.max_tries = 2",
        "setattr(metadata, '_src_node_id', 1)",
    ],
)
def test_a_private_use_is_noticed(source, private_attributes):
    assert private_uses(source, private_attributes)


def test_only_two_modules_use_flowers_private_names(private_attributes):
    uses = {}
    for path in SOURCE.rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        if "flwr" in source or "integrations.flower" in source:
            uses[path.relative_to(SOURCE).as_posix()] = private_uses(source, private_attributes)
    assert {module for module, names in uses.items() if names} == ALLOWED, uses
