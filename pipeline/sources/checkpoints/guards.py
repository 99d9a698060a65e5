"""Reads what `torch.export` assumed about sizes. The ONNX graph does not check those assumptions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import sympy
import torch

from pipeline.core.errors import VerificationError
from pipeline.core.signature.shapes import Point

_MOST_SIZES = 4  # for each dimension


def doubtful_sizes(
    program: torch.export.ExportedProgram, point: Point, axes: Mapping[str, Mapping[int, str]]
) -> dict[str, tuple[int, ...]]:
    """Returns, for each named dimension, some sizes at which the model's code takes another path than the traced one.

    `point` has the traced shapes. An axis that has to vary and was frozen is an error.
    """
    placeholders = {node.name: node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"}
    tensors: list[Any] = [placeholders[name] for name in program.graph_signature.user_inputs if name in placeholders]
    names: dict[Any, str] = {}
    traced: dict[Any, int] = {}
    guards: list[Any] = []
    for name, tensor in zip(point, tensors, strict=True):
        for axis, dimension in axes[name].items():
            size = tensor.shape[axis]
            if isinstance(size, int) or size.node.expr.is_number:
                raise VerificationError(
                    f"tracing froze axis {axis} ('{dimension}') of input '{name}' at {point[name][axis]}, "
                    "but it has to vary.",
                    "in the model's code, look for int(), len(), a loop or a constant that stands for that size. "
                    "Or give the input one fixed shape with shapes=.",
                )
            names[size.node.expr], traced[size.node.expr] = dimension, point[name][axis]
            guards = [size.node.shape_env.replace(guard.expr) for guard in size.node.shape_env.guards]
    doubtful: dict[str, set[int]] = {}
    for guard in set(guards):
        for symbol in guard.free_symbols & names.keys():
            bounds = {abs(int(number)) for number in guard.atoms(sympy.Integer)} | {traced[symbol]}
            for size in {bound + step for bound in bounds for step in (-1, 0, 1) if 1 < bound + step < 2**31}:
                if _is_broken(guard, traced | {symbol: size}):
                    doubtful.setdefault(names[symbol], set()).add(size)
    return {name: tuple(sorted(sizes)[:_MOST_SIZES]) for name, sizes in doubtful.items()}


def _is_broken(guard: Any, sizes: Mapping[Any, int]) -> bool:
    try:
        return guard.xreplace({symbol: sympy.Integer(size) for symbol, size in sizes.items()}) is sympy.false
    except (ArithmeticError, AssertionError, TypeError, ValueError):  # an inner size is zero or less, so nothing runs
        return False
