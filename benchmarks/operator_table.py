"""Writes docs/operators.md by building each of ONNX's operator tests. `python -m benchmarks.operator_table`."""

from __future__ import annotations

import collections
import contextlib
from pathlib import Path

import onnx

from benchmarks import node_tests, node_trials
from benchmarks.node_tests import NodeTest
from pipeline.core import files
from pipeline.core.errors import PipelineError
from pipeline.core.process import ChildProcess
from pipeline.graph.lowering import classic
from pipeline.graph.lowering.rule import ANY
from pipeline.graph.lowering.rules import LOWERING_RULES, no_replacement
from pipeline.trt import capabilities, environment, library

PAGE = Path(__file__).resolve().parents[1] / "docs" / "operators.md"
_HEAD = """# Operators

`python -m benchmarks.operator_table` writes this page. It builds the operator tests of onnx {onnx} with TensorRT-RTX
{backend}, leaving out those with random results, and those whose inputs or outputs are of a type that TensorRT lacks.
No engine is run for it.

A test is **taken** if TensorRT builds it as it is, **lowered** if it builds after [lowering](lowering.md), and
otherwise **refused**. Where an operator's tests differ, the row counts each. "Lowering" names the kinds that were used,
or that have a rule for the operator. "Classic" is what NVIDIA's table says of TensorRT {classic}; it is untried.

## Standard operators

| Operator | TensorRT-RTX | Lowering | Classic |
|---|---|---|---|
"""
_OTHERS = """
## Other operators

These are lowered when TensorRT refuses them.

| Operator | Lowering |
|---|---|
"""


def _build_outcome(test: NodeTest, child: ChildProcess, plan: Path) -> tuple[str, set[str]]:
    target = library.LibrarySpec(capabilities.RTX)
    with contextlib.suppress(PipelineError):
        child.call(node_trials.plain_build, test, target, plan, timeout_s=120)
        return "taken", set()
    with contextlib.suppress(PipelineError):
        return "lowered", child.call(node_trials.lowered_build, test, target, plan, timeout_s=120)
    return "refused", set()


def _rules_by_operator() -> dict[str, set[str]]:
    by_operator = collections.defaultdict(set)
    for rule in LOWERING_RULES:
        for op in set(rule.replacements) - {ANY} if rule is not no_replacement.RULE else ():
            by_operator[op].add(rule.name)
    return by_operator


def _row(op: str, fates: collections.Counter[str], rules: set[str]) -> str:
    counts = [f"{fates[fate]} {fate}" for fate in ("taken", "lowered", "refused") if fates[fate]]
    verdict = ", ".join(counts) if len(fates) > 1 else next(iter(fates), "no such test")
    other = {True: "yes", False: "no", None: "not listed"}[classic.takes(op)]
    return f"| {op} | {verdict} | {', '.join(sorted(rules))} | {other} |\n"


def main() -> None:
    """Builds every test, and writes the page."""
    fates: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    rules = _rules_by_operator()
    with files.scratch_folder() as folder, contextlib.closing(ChildProcess("TensorRT")) as child:
        for test in node_tests.collect():
            fate, used = _build_outcome(test, child, folder / "engine.plan")
            fates[test.op][fate] += 1
            rules[test.op] |= used
            if fate == "refused":
                print(f"{test.name} is refused", flush=True)
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain and not schema.deprecated}
    backend = environment.find_host(capabilities.RTX, None, None).backend
    text = _HEAD.format(onnx=onnx.__version__, backend=backend.version, classic=classic.VERSION)
    text += "".join(_row(op, fates[op], rules[op]) for op in sorted(standard)) + _OTHERS
    others = sorted(op for op in set(rules) - standard if rules[op])
    files.write_text(PAGE, text + "".join(f"| {op} | {', '.join(sorted(rules[op]))} |\n" for op in others))


if __name__ == "__main__":
    main()
