"""Loads a program that `torch.export.save` wrote, with the ranges of sizes that it was exported for."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.utils import _pytree as pytree

from pipeline.core.errors import InputError
from pipeline.sources.checkpoints.specs import BATCH, ExportSpec
from pipeline.sources.checkpoints.torch_model import Tensors, TorchModel, like_examples

_UNBOUNDED_MAX = 8  # for a size with no upper bound, unless its example is larger


def load(spec: ExportSpec) -> TorchModel:
    """Loads the file. It can hold a pickle, so it comes only from a local path that the user named."""
    assert spec.checkpoint.path
    with spec.checkpoint.path.open("rb") as file:
        program = torch.export.load(file)
    if program.example_inputs is None:
        raise InputError(f"'{spec.checkpoint.name}' holds no example inputs.", "save it with its example_inputs.")
    leaves, structure = pytree.tree_flatten(program.example_inputs)
    names = list(program.graph_signature.user_inputs)
    examples = {name: leaf for name, leaf in zip(names, leaves, strict=True) if isinstance(leaf, torch.Tensor)}
    declared = {node.name: node.meta["val"].shape for node in program.graph.nodes if node.name in examples}
    module = program.module()

    def call(inputs: Tensors) -> Any:
        values = [inputs.get(name, leaf) for name, leaf in zip(names, leaves, strict=True)]
        arguments, keywords = pytree.tree_unflatten(values, structure)
        return module(*arguments, **keywords)

    symbolic = {
        name: {axis: size.node.expr for axis, size in enumerate(shape) if isinstance(size, torch.SymInt)}
        for name, shape in declared.items()
    }
    corners = _corners(program, symbolic, examples)
    profile = {
        name: {
            which: [
                int(symbolic[name][axis].subs(sizes)) if axis in symbolic[name] else size
                for axis, size in enumerate(example.shape)
            ]
            for which, sizes in corners.items()
        }
        for name, example in examples.items()
        if symbolic[name]
    }
    batch = next((axes[0] for axes in symbolic.values() if 0 in axes), None)
    return TorchModel(
        module,
        call,
        shapes={name: tuple(example.shape) for name, example in examples.items()},
        make_inputs=like_examples(examples),
        dynamic_axes={
            name: {axis: BATCH if size == batch else f"{name}_{axis}" for axis, size in axes.items()}
            for name, axes in symbolic.items()
        },
        settings={"model.profiles": [profile]} if profile else {},
        program=program,
    )


def _corners(program: Any, symbolic: dict[str, dict[int, Any]], examples: Tensors) -> dict[str, dict[Any, int]]:
    """Returns the min, opt and max of each symbol. The opt is its size in the examples."""
    import sympy

    equations = [size - examples[name].shape[axis] for name, axes in symbolic.items() for axis, size in axes.items()]
    corners: dict[str, dict[Any, int]] = {"min": {}, "opt": {}, "max": {}}
    for symbol, usual in (sympy.solve(equations, dict=True)[0] if equations else {}).items():
        bounds = program.range_constraints[symbol]
        corners["min"][symbol] = max(1, int(bounds.lower))
        corners["opt"][symbol] = int(usual)
        is_bounded = math.isfinite(float(bounds.upper))
        corners["max"][symbol] = int(bounds.upper) if is_bounded else max(int(usual), _UNBOUNDED_MAX)
    return corners
