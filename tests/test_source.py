"""What the linters cannot check: one thing a line, and a reference that follows the docstrings."""

import ast
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[1]


def does_several_things(node):
    if isinstance(node, ast.Assign):
        unpacks_a_tuple = isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple)
        return len(node.targets) > 1 or unpacks_a_tuple
    return isinstance(node, ast.NamedExpr)


def test_the_source_does_one_thing_a_line():
    assert any(map(does_several_things, ast.walk(ast.parse("a, b = 1, 2"))))
    lines = [
        f"{file}:{node.lineno}"
        for file in (ROOT / "src").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if does_several_things(node)
    ]
    assert not lines


def test_the_reference_is_that_of_the_docstrings():
    script = runpy.run_path(ROOT / "docs/reference.py")
    assert script["page"]() == script["PAGE"].read_text(encoding="utf-8"), "run python docs/reference.py"
