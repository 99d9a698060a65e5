"""Works out how the files of `model.parts` connect, by the names of their inputs and outputs."""

from __future__ import annotations

import graphlib
import itertools
from collections.abc import Mapping, Sequence

from pipeline.core import wildcards
from pipeline.core.errors import InputError, choices
from pipeline.core.record.parts import ChainLayout, ChainStep
from pipeline.core.signature.info import TensorInfo
from pipeline.core.units import format_shape
from pipeline.parts.part_files import PartFile

_RENAME = "parts are joined by the names of their tensors, so rename it in one of the files."


def chain_of(parts: Mapping[str, PartFile], asked_outputs: Sequence[str]) -> ChainLayout:
    """Returns the parts in running order, and refuses those that do not make one model.

    An input that no part gives is the model's. By default, so is an output that no part reads.
    """
    writers = _writers(parts)
    _check_tensors(parts, writers)
    needs = {
        name: [writers[tensor.name] for tensor in part.info.inputs if tensor.name in writers]
        for name, part in parts.items()
    }
    order = _running_order(needs)
    _check_connected(parts)
    steps = tuple(
        ChainStep(name, parts[name].settings.runtime, _names(parts[name].info.inputs), _names(parts[name].info.outputs))
        for name in order
    )
    read = dict.fromkeys(name for step in steps for name in step.inputs)
    written = [name for step in steps for name in step.outputs]
    outputs = _selected(written, asked_outputs) if asked_outputs else [name for name in written if name not in read]
    for step in steps:
        if not any(name in read or name in outputs for name in step.outputs):
            raise InputError(
                f"none of model.outputs needs part '{step.part}'.", f"leave it out, with model.parts.{step.part}=null."
            )
    return ChainLayout(tuple(name for name in read if name not in writers), tuple(outputs), steps)


def _names(tensors: Sequence[TensorInfo]) -> tuple[str, ...]:
    return tuple(tensor.name for tensor in tensors)


def _writers(parts: Mapping[str, PartFile]) -> dict[str, str]:
    writers: dict[str, str] = {}
    for name, part in parts.items():
        if returned := list(part.info.renamed):
            raise InputError(f"part '{name}' has '{returned[0]}' as both an input and an output.", _RENAME)
        for tensor in part.info.outputs:
            if (other := writers.setdefault(tensor.name, name)) != name:
                raise InputError(f"the parts '{other}' and '{name}' both give '{tensor.name}'.", _RENAME)
    return writers


def _check_tensors(parts: Mapping[str, PartFile], writers: Mapping[str, str]) -> None:
    """Refuses a tensor that two parts declare with different types, ranks or fixed sizes."""
    first = {tensor.name: (name, tensor) for name, part in parts.items() for tensor in part.info.outputs}
    for name, part in parts.items():
        for tensor in part.info.inputs:
            other_name, other = first.setdefault(tensor.name, (name, tensor))
            is_an_output = tensor.name in writers
            if other.dtype == tensor.dtype and _fit(other, tensor, may_be_undeclared=is_an_output):
                continue
            raise InputError(
                f"part '{other_name}' {'gives' if is_an_output else 'takes'} '{tensor.name}' as {other.dtype} "
                f"{format_shape(other.shape)}, but part '{name}' takes it as {tensor.dtype} "
                f"{format_shape(tensor.shape)}.",
                "export the two so that they agree. If these are different tensors, rename one.",
            )


def _fit(first: TensorInfo, second: TensorInfo, *, may_be_undeclared: bool) -> bool:
    if may_be_undeclared and not first.shape:
        return True
    sizes = zip(first.shape, second.shape, strict=False)
    return len(first.shape) == len(second.shape) and all(
        one == other or isinstance(one, str) or isinstance(other, str) for one, other in sizes
    )


def _running_order(needs: Mapping[str, Sequence[str]]) -> list[str]:
    """Sorts the parts so that each follows those that it reads from, and otherwise keeps the user's order."""
    sorter, order = graphlib.TopologicalSorter(needs), list[str]()
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        raise InputError(
            f"the parts feed each other in a cycle: {' -> '.join(error.args[1])}.",
            "a chain runs each part once. If an output only shares its name with an input, rename it.",
        ) from None
    while sorter.is_active():
        ready = sorted(sorter.get_ready(), key=list(needs).index)
        sorter.done(*ready)
        order += ready
    return order


def _check_connected(parts: Mapping[str, PartFile]) -> None:
    """Refuses parts that share no tensor with the others, which nearly always means that two names differ."""
    tensors = {name: {*_names(part.info.inputs), *_names(part.info.outputs)} for name, part in parts.items()}
    joined = list(itertools.islice(parts, 1))
    for name in joined:  # the list grows as it is read
        joined += [other for other in parts if other not in joined and tensors[name] & tensors[other]]
    if apart := next((name for name in parts if name not in joined), None):
        raise InputError(
            f"part '{apart}' ({_signature(parts[apart])}) shares no tensor with part '{joined[-1]}' "
            f"({_signature(parts[joined[-1]])}).",
            "give an output and the input that it feeds the same name. For separate models, use a sweep.",
        )


def _signature(part: PartFile) -> str:
    return f"{', '.join(_names(part.info.inputs))} -> {', '.join(_names(part.info.outputs))}"


def _selected(written: Sequence[str], patterns: Sequence[str]) -> list[str]:
    selected: list[str] = []
    for pattern in patterns:
        if not (matches := wildcards.matching(pattern, written)):
            raise InputError(f"model.outputs: no part has an output '{pattern}'.", choices(pattern, written))
        selected += matches
    return list(dict.fromkeys(selected))
