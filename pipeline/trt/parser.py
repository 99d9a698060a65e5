"""Runs TensorRT's ONNX parser, and words what it refuses."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.core.errors import GraphRefusedError
from pipeline.trt import capabilities, library
from pipeline.trt.library import Library, LibrarySpec

DATA_DEPENDENT_OPS = ("NonZero", "NonMaxSuppression", "Unique", "Compress")
NOT_IMPLEMENTED = "no layer or plugin implements it"


@dataclass(frozen=True)
class Refusal:
    node: str
    op: str
    reason: str


@dataclass(frozen=True)
class ParserResult:
    refusals: tuple[Refusal, ...]
    shape_tensors: tuple[str, ...]


@dataclass(frozen=True)
class Network:
    """Holds a parsed network with its parser, which owns the weights and so must live as long."""

    builder: Any
    parser: Any
    definition: Any
    refusals: tuple[Refusal, ...]

    @property
    def inputs(self) -> list[Any]:
        return [self.definition.get_input(index) for index in range(self.definition.num_inputs)]


def open_network(lib: Library, path: Path) -> Network:
    builder = lib.trt.Builder(lib.logger)
    definition = lib.create_network(builder)
    parser = lib.trt.OnnxParser(definition, lib.logger)
    refusals: list[Refusal] = []
    # On Windows the parser cannot open a path with non-ASCII letters. Our file names have none, but folders may.
    before = os.getcwd()
    os.chdir(path.parent)
    try:
        parsed = parser.parse_from_file(path.name)
    finally:
        os.chdir(before)
    if not parsed:
        errors = [parser.get_error(index) for index in range(parser.num_errors)]
        refusals = [Refusal(error.node_name(), error.node_operator(), _reason(error.desc())) for error in errors]
        refusals = refusals or [Refusal("", "", lib.last_errors())]
    return Network(builder, parser, definition, tuple(refusals))


def _reason(description: str) -> str:
    if description.strip() == "false" or re.search(r"plugin.*not found", description, re.IGNORECASE):
        return NOT_IMPLEMENTED
    return " ".join(library.without_noise(description).split())[:300]


def check(target: LibrarySpec, path: Path) -> ParserResult:
    network = open_network(library.load(target), path)
    inputs = [] if network.refusals else network.inputs
    return ParserResult(network.refusals, tuple(tensor.name for tensor in inputs if tensor.is_shape_tensor))


def refused(backend: str, refusals: Sequence[Refusal], *, saw_all: bool = True) -> GraphRefusedError:
    groups: dict[tuple[str, str], dict[str, None]] = {}
    for refusal in refusals:
        groups.setdefault((refusal.op, refusal.reason), {})[f"'{refusal.node}'"] = None
    lines = "".join(
        f"\n    {op} {', '.join(nodes)}: {reason}" if op else f"\n    {reason}"
        for (op, reason), nodes in groups.items()
    )
    if not saw_all:
        lines += "\n    The parser could not go past these, so there may be more."
    fix = "export the model without them, or load a plugin that implements them with builder.plugins=[...]."
    if not capabilities.of(backend).data_dependent_shapes and any(
        refusal.op in DATA_DEPENDENT_OPS for refusal in refusals
    ):
        fix = (
            "TensorRT-RTX has no operators whose output size depends on the data. Use classic TensorRT "
            "(pip install tensorrt, then backend=tensorrt), or export the model without them and do that step outside."
        )
    return GraphRefusedError(f"{backend} cannot take these parts of the model:{lines}", fix)
