"""The messages that docs/troubleshooting.md quotes, and the flags that docs/commands.md lists, are the product's."""

import ast
import functools
import re

from tests import support


def page(name):
    return (support.ROOT / "docs" / name).read_text(encoding="utf-8")


@functools.cache
def source_nodes():
    paths = (support.ROOT / "pipeline").rglob("*.py")
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))]


def strings_in_source():
    """Returns every string but the docstrings. The parser has joined those that are written over several lines."""
    docstrings = {id(node.value) for node in source_nodes() if isinstance(node, ast.Expr)}
    constants = [node for node in source_nodes() if isinstance(node, ast.Constant) and id(node) not in docstrings]
    return [node.value for node in constants if isinstance(node.value, str)]


def test_each_quoted_message_is_in_the_source():
    first_cells = re.findall(r"^\| (?!Message \|)(.*?) \|", page("troubleshooting.md"), re.MULTILINE)
    quotes = [re.findall(r"`(.*?)`", cell) for cell in first_cells]
    assert quotes
    assert all(quotes)
    fragments = {fragment.strip() for row in quotes for quote in row for fragment in quote.split("…")}
    source = "\n".join(strings_in_source())
    assert {fragment for fragment in fragments if fragment not in source} == set()


def test_each_flag_is_in_the_reference():
    calls = [node for node in source_nodes() if isinstance(node, ast.Call)]
    names = [name for call in calls if getattr(call.func, "attr", "") == "add_argument" for name in call.args]
    flags = {name.value for name in names if isinstance(name, ast.Constant) and name.value.startswith("-")}
    assert "--multirun" in flags
    assert flags - set(re.findall(r"`(-[\w-]+)", page("commands.md"))) == set()
