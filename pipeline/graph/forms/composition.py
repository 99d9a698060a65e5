"""Composes transformations into forms: lists the plausible ones, reads a form's name, and writes its nodes.

A transformation computes a layer by way of another layer, to which the next transformation applies. A form's name
joins theirs with `+`, each followed by its numbers: `pad_inputs_4+fold_space_2x2`.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from pipeline.graph.forms.layers import Layer, Operands
from pipeline.graph.forms.sizes import Size, largest, timed
from pipeline.graph.forms.writer import FormWriter

Compute = Callable[[Operands], ir.Value]
Numbers = tuple[int, ...]

_MOST_STEPS = 3
_MOST_FORMS = 20
_ESTIMATE_ERROR = 1.5  # a form is offered unless its estimate is this many times the plain one's
_MOST_ARITHMETIC = 64  # times the plain form's
_MOST_ELEMENTS = 1 << 28  # that a form may add, at the largest shapes


@dataclass(frozen=True)
class Step:
    """Computes a layer by way of an inner layer, or with none."""

    inner: Layer | None
    write: Callable[[FormWriter, Operands, Compute], ir.Value]  # its last argument writes the inner layer
    overhead_us: float = 0.0  # a rough time for the nodes around the inner layer
    only_moves: bool = True  # it only moves the inner result, so an activation can go inside, and fuse there
    calls: int = 1  # of the inner layer
    elements: Size = 0  # of the largest tensor that is not the inner layer's


@dataclass(frozen=True)
class Transformation:
    """Holds one way to change a kind of layer."""

    name: str
    layer_type: type[Layer]
    step: Callable[..., Step | None]  # takes the layer and the numbers; None if they do not fit it
    offers: Callable[[Any], Iterable[Numbers]] = lambda layer: [()]  # the numbers worth timing on a layer
    number_count: int | None = 0  # None stands for one for each spatial axis
    only_prepares: bool = False  # it is offered only with another after it


def part_name(name: str, numbers: Numbers) -> str:
    """Returns how a transformation with these numbers is written in a form."""
    return f"{name}_{'x'.join(map(str, numbers))}" if numbers else name


def read_part(part: str) -> tuple[str, Numbers]:
    """Splits one part of a form's name into the transformation's name and its numbers."""
    parsed = re.fullmatch(r"(.*)_([1-9]\d{0,3}(?:x[1-9]\d{0,3})*)", part, re.ASCII)
    return (parsed[1], tuple(map(int, parsed[2].split("x")))) if parsed else (part, ())


def steps_of(layer: Layer, form: str, transformations: Sequence[Transformation]) -> list[Step] | None:
    """Returns the steps of a form, or None if it does not fit the layer."""
    steps: list[Step] = []
    inner: Layer | None = layer
    for name, numbers in map(read_part, form.split("+")):
        fitting = (t for t in transformations if t.name == name and isinstance(inner, t.layer_type))
        if inner is None or (transformation := next(fitting, None)) is None:
            return None
        count = transformation.number_count
        if len(numbers) != (len(inner.shape) - 2 if count is None else count):
            return None
        if (step := transformation.step(inner, *numbers)) is None or _is_too_large(layer, step):
            return None
        steps.append(step)
        inner = step.inner
    return steps


def write(
    writer: FormWriter,
    steps: Sequence[Step],
    operands: Operands,
    activation: Callable[[ir.Value], ir.Value] = lambda value: value,
) -> ir.Value:
    """Adds the nodes of a form, with the activation as close to the innermost layer as it can be."""
    step, rest = steps[0], steps[1:]
    inside = activation if step.only_moves else lambda value: value

    def compute(inner_operands: Operands) -> ir.Value:
        assert step.inner is not None
        return write(writer, rest, inner_operands, inside) if rest else inside(step.inner.write(writer, inner_operands))

    result = step.write(writer, operands, compute)
    return result if step.only_moves else activation(result)


def plausible_forms(layer: Layer, transformations: Sequence[Transformation]) -> list[str]:
    """Lists the forms that may beat a layer's plain one, the most promising first.

    Only the first few may be timed, and estimates are rough. So a form moves down for its length and for each
    transformation that earlier forms have, and far down if it differs from one of them only in padding.
    """
    estimates = dict(_compositions(layer, layer, transformations, _ESTIMATE_ERROR * layer.time_to_beat_us(), depth=1))
    unpadded = {parts: tuple(part for part in parts if not part.startswith("pad_")) for parts in estimates}
    names = {parts: [read_part(part)[0] for part in unpadded[parts]] for parts in estimates}
    forms, uses = list[str](), Counter[object]()

    def handicapped_us(parts: tuple[str, ...]) -> float:
        tenths = 2 * len(names[parts]) + sum(uses[name] for name in names[parts]) + 5 * uses[unpadded[parts]]
        return estimates[parts] * (1 + tenths / 10)

    while estimates and len(forms) < _MOST_FORMS:
        best = min(estimates, key=handicapped_us)
        forms.append("+".join(best))
        uses.update([unpadded[best], *names[best]])
        del estimates[best]
    return forms


def _compositions(
    source: Layer, layer: Layer, transformations: Sequence[Transformation], most_us: float, depth: int
) -> Iterator[tuple[tuple[str, ...], float]]:
    """Yields the parts and the estimate of each form under `most_us` whose transformations are in the list's order."""
    for index, transformation in enumerate(transformations):
        offers = transformation.offers(layer) if isinstance(layer, transformation.layer_type) else ()
        inner_layers: set[Layer | None] = set()
        for numbers in offers:
            step = transformation.step(layer, *numbers)
            if step is None or step.overhead_us > most_us or step.inner in inner_layers:
                continue
            if _is_wasteful(source, step) or _is_too_large(source, step):
                continue
            inner_layers.add(step.inner)
            part, left_us = part_name(transformation.name, numbers), (most_us - step.overhead_us) / step.calls
            inner_us = step.inner.estimate_us() if step.inner else 0.0
            if inner_us <= left_us and not transformation.only_prepares:
                yield (part,), step.overhead_us + step.calls * inner_us
            if step.inner and depth < _MOST_STEPS:
                # Each further step must promise a gain of its own.
                later, bound_us = transformations[index + 1 :], min(left_us, 0.97 * inner_us)
                for parts, rest_us in _compositions(source, step.inner, later, bound_us, depth + 1):
                    if read_part(parts[0])[0] != transformation.name:
                        yield (part, *parts), step.overhead_us + step.calls * rest_us


def _is_too_large(source: Layer, step: Step) -> bool:
    elements = largest(step.elements) + (largest(step.inner.elements) if step.inner else 0)
    return elements > 2 * largest(source.elements) + _MOST_ELEMENTS


def _is_wasteful(source: Layer, step: Step) -> bool:
    if step.inner is None:
        return False
    arithmetic, weights = step.calls * timed(step.inner.multiply_adds), step.calls * step.inner.weight_count
    return arithmetic > _MOST_ARITHMETIC * timed(source.multiply_adds) or weights > 5 * source.weight_count + (1 << 21)
