"""Divides one ONNX file into the steps of a chain, and writes their files. Importing this loads onnx."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from pipeline.core import wildcards
from pipeline.core.errors import InputError, choices
from pipeline.core.record.parts import ChainLayout, ChainStep, StepCondition
from pipeline.core.signature import shapes
from pipeline.core.signature.info import Shape
from pipeline.core.signature.shapes import Profile, ShapeRange
from pipeline.data.input_cases import Case
from pipeline.graph import noise
from pipeline.graph.analysis import branch_inputs
from pipeline.graph.edit import Editor, all_nodes, is_random, with_inner
from pipeline.graph.execution import cpu, synthetic
from pipeline.graph.files import load
from pipeline.graph.interface import adapting, output_selection
from pipeline.graph.partition import branch_split, decisions, early_noise, near_ties, placement, sizes
from pipeline.graph.partition.dataflow import Dataflow
from pipeline.job_context import JobContext
from pipeline.parts.division import CHECKED_GRAPH, GRAPH, Division, DivisionSpec, StepFacts


@dataclass(frozen=True)
class _Piece:
    """Holds one step before it has a name."""

    model: ir.Model
    is_engine: bool
    profiles: tuple[Profile, ...] = ()
    may_overflow: bool = False  # an input may be outside the profiles although the model's own are within theirs
    multiply_adds: int | None = None
    decisions: Collection[str] = ()


@dataclass
class _Steps:
    """Collects the steps, and saves their files in a folder."""

    folder: Path
    prefix: str
    chain: list[ChainStep] = field(default_factory=list)
    facts: dict[str, StepFacts] = field(default_factory=dict)

    def add(self, name: str, piece: _Piece, when: StepCondition | None = None) -> None:
        name = self.prefix + name
        graph, watched = piece.model.graph, near_ties.watched(piece.model, piece.decisions)
        load.save(piece.model, self.folder / GRAPH.format(name))
        if watched:
            checked = near_ties.following_reference(piece.model, piece.decisions)
            load.save(checked, self.folder / CHECKED_GRAPH.format(name))
        inputs, outputs = (tuple(str(value.name) for value in side) for side in (graph.inputs, graph.outputs))
        step = ChainStep(name, "tensorrt" if piece.is_engine else "onnxruntime", inputs, outputs, when)
        self.chain.append(replace(step, cpu_graph=piece.may_overflow))
        self.facts[name] = StepFacts(piece.profiles, piece.multiply_adds, tuple(watched))

    def add_all(self, pieces: Sequence[_Piece], when: StepCondition | None = None) -> None:
        """Adds steps under numbered names, such as `engine_1`, or `if_true_cpu_2` in a branch."""
        prefix = [f"if_{str(when.value).lower()}"] if when else []
        counts = {True: itertools.count(1), False: itertools.count(1)}
        for piece in pieces:
            numbered = [f"{'engine' if piece.is_engine else 'cpu'}_{next(counts[piece.is_engine])}"]
            self.add("_".join(prefix if when and len(pieces) == 1 else prefix + numbered), piece, when)


def divide(spec: DivisionSpec, folder: Path, context: JobContext) -> Division:
    """Writes the steps' files into the folder, and returns the division."""
    source, steps, on_cpu = spec.samples.source, _Steps(folder, spec.prefix), Counter[str]()
    context.progress("dividing the model", 0, None)
    model, outputs = _with_all_outputs(spec)
    for value in (value for node in model.graph for value in node.outputs):
        if value.name and not value.is_graph_output():
            value.name = spec.prefix + value.name
    names = _node_names(model, spec)
    switches = [tensor.name for tensor in source.info.inputs if tensor.picks_branch]
    condition = _condition_to_split_on(model, switches, names)
    for when, variant, cases in _variants(model, condition, spec.samples.cases, steps):
        kept = [node for node in all_nodes(variant.graph) if node.name in names]
        on_cpu.update(node.op_type for node in kept)
        if not (cases and variant.graph.inputs):  # no shape in the profiles suits this branch, or it gives constants
            steps.add_all([_Piece(variant, is_engine=False, multiply_adds=0)], when)
        elif kept or not all(map(output_selection.is_numeric, variant.graph.inputs)):
            steps.add_all(_partition(variant, names, cases, spec), when)
        else:
            steps.add_all([_Piece(variant, True, _input_profiles(variant, cases, spec))], when)
    inputs = tuple(str(value.name) for value in model.graph.inputs)
    has_cache = any(map(synthetic.is_cache, source.info.inputs))
    return Division(ChainLayout(inputs, outputs, tuple(steps.chain)), steps.facts, dict(on_cpu), condition, has_cache)


def _with_all_outputs(spec: DivisionSpec) -> tuple[ir.Model, tuple[str, ...]]:
    """Returns the model with the user's outputs and those that a check compares, and the names of the former."""
    source = spec.samples.source
    model = source.file.copy()
    asked = output_selection.expand(model, spec.outputs) or tuple(str(value.name) for value in model.graph.outputs)
    both = tuple(dict.fromkeys([*asked, *source.interface.outputs]))
    model = adapting.adapt(model, dataclasses.replace(source.interface, outputs=both))
    return model, tuple(str(value.name) for value in model.graph.outputs[: len(asked)])


def _node_names(model: ir.Model, spec: DivisionSpec) -> set[str]:
    """Names the model's nodes that were refused or asked for. A lowering's node stands for its origin."""
    known = [str(node.name) for node in all_nodes(model.graph)]
    names = {
        max((name for name in known if f"{refused}/".startswith(f"{name}/")), key=len, default=refused)
        for refused in spec.refused
    }
    for pattern in spec.asked:
        if not (matches := wildcards.matching(pattern, known)):
            close = choices(pattern, known).partition("use one of")[0]
            raise InputError(
                f"lowering.fallback_nodes: no node matches '{pattern}'.",
                f"{close}node names look like: {', '.join(known[:5])}.",
            )
        names.update(matches)
    return names


def _condition_to_split_on(model: ir.Model, switches: Sequence[str], names: Collection[str]) -> str | None:
    """Names the tensor that picks a branch, if one of these nodes is an If that inputs decide, or is in one."""
    ifs = branch_inputs.decided_ifs(model, switches)
    if any(member.name in names for node in ifs for member in with_inner(node)):
        return branch_split.condition_of(model, switches)
    return None


def _variants(
    model: ir.Model, condition: str | None, cases: Sequence[Case], steps: _Steps
) -> Iterator[tuple[StepCondition | None, ir.Model, Sequence[Case]]]:
    """Yields the model of each branch with the cases that take it, after adding any step that picks the branch."""
    if condition is None:
        yield None, model, cases
        return
    if condition in cases[0].feeds:
        values = [case.feeds[condition] for case in cases]
    else:
        steps.add("condition", piece := _Piece(branch_split.computing(model, condition), False, multiply_adds=0))
        with cpu.open_model(piece.model) as run:
            values = [run(case.feeds)[condition] for case in cases]
    for side in (False, True):
        taking = [case for case, value in zip(cases, values, strict=True) if bool(value.all()) == side]
        variant = branch_split.branch(model, condition, np.full_like(values[0], side))
        yield StepCondition(condition, side), variant, taking


def _cases_by_profile(cases: Sequence[Case], profiles: Sequence[Profile]) -> Iterator[tuple[list[int], int]]:
    """Yields for each profile the numbers of its cases from smallest to largest, and that of the case for its opt."""
    by_size = sorted(range(len(cases)), key=lambda number: sum(map(math.prod, cases[number].point.values())))
    for profile in profiles:
        if numbers := [number for number in by_size if shapes.holds(profile, cases[number].point)]:
            at_opt = (number for number, case in enumerate(cases) if case.point == shapes.corner(profile, "opt"))
            yield numbers, next(at_opt, numbers[len(numbers) // 2])


def _spanning(opt: Shape, others: Sequence[Shape]) -> ShapeRange:
    columns = list(zip(opt, *others, strict=True))
    return ShapeRange(tuple(map(min, columns)), opt, tuple(map(max, columns)))


def _input_profiles(model: ir.Model, cases: Sequence[Case], spec: DivisionSpec) -> tuple[Profile, ...]:
    """Returns the model's profiles, narrowed to the inputs that a branch reads and to the shapes that it runs at."""
    source, read = spec.samples.source, {value.name for value in model.graph.inputs}
    names = [tensor.name for tensor in source.info.inputs if tensor.name in read]
    return tuple(
        {name: _spanning(cases[opt].point[name], [cases[number].point[name] for number in numbers]) for name in names}
        for numbers, opt in _cases_by_profile(cases, source.profiles)
    )


def _partition(model: ir.Model, names: Collection[str], cases: Sequence[Case], spec: DivisionSpec) -> list[_Piece]:
    """Divides a model around the named nodes."""
    model = _prepared(model, shapes.all_corners(spec.samples.source.profiles))
    on_cpu = {node for node in model.graph if any(member.name in names for member in with_inner(node))}
    flow = Dataflow(model, on_cpu)
    on_cpu |= decisions.sized_by_values(flow)
    deciding, leading = decisions.leading_to(on_cpu, flow)
    # With the noise as an input, the engines that are checked are the very ones that ship.
    on_cpu |= leading | {node for node in model.graph if any(map(is_random, with_inner(node)))}

    observations = sizes.observe(model, [case.feeds for case in cases])
    finder = sizes.SizeFinder(flow, observations)
    by_profile = list(_cases_by_profile(cases, spec.samples.source.profiles))
    typical = finder.as_observed(_typical_run(observations, by_profile[0][1]))
    steps = placement.place(flow, on_cpu, typical.tensors)

    in_engines = set(flow.with_repeated(node for step in steps if step.is_engine for node in step.nodes))
    corners = [
        (finder.smallest(numbers[0], in_engines), opt, finder.largest(numbers[-1], in_engines, spec.headroom), numbers)
        for numbers, opt in by_profile
    ]

    def profiles_of(inputs: Sequence[ir.Value]) -> Iterator[Profile]:
        for smallest, opt, largest, numbers in corners:
            profile = {}
            for value in inputs:
                least, most = smallest.tensors[value].shape, largest.tensors[value].shape
                # No engine is built for an empty selection, and sizes need not grow with the model's inputs.
                at_opt = tuple(size or floor for size, floor in zip(observations[opt][value], least, strict=True))
                seen = [] if value in typical.uncertain else [observations[number][value] for number in numbers]
                profile[str(value.name)] = _spanning(at_opt, [least, most, *seen])
            yield profile

    pieces = []
    for step in steps:
        piece, (inputs, outputs) = flow.piece(step.nodes), flow.borders(step.nodes)
        for value, copy in zip((*inputs, *outputs), (*piece.graph.inputs, *piece.graph.outputs), strict=True):
            if copy.shape is None and len(ranks := {len(seen[value]) for seen in observations if value in seen}) == 1:
                copy.shape = ir.Shape([None] * ranks.pop())
        if step.is_engine:
            _declare_fixed_sizes(piece, profiles := tuple(profiles_of(inputs)), inner=inputs)
            pieces.append(_Piece(piece, True, profiles, may_overflow=not typical.uncertain.isdisjoint(inputs)))
        else:
            is_exact = not any(earlier.is_engine for earlier in pieces)  # nothing before it rounds differently
            own = [] if is_exact else [str(node.name) for node in deciding if node in step.nodes]
            pieces.append(_Piece(piece, False, multiply_adds=step.multiply_adds, decisions=own))
    return pieces


def _prepared(model: ir.Model, corners: Sequence[shapes.Point]) -> ir.Model:
    """Returns the model in a form in which each output has a node, and noise comes only from plain draws."""
    if noise.draws_noise(model):
        model = noise.with_plain_draws(model)
        early_noise.take_shapes_from_inputs(model, corners)
    editor = Editor(model)
    for value in [value for value in model.graph.outputs if value.is_initializer()]:
        editor.take_output(value, editor.add("Identity", [value], model.graph))
    return model


def _typical_run(observations: Sequence[sizes.Observation], at_opt: int) -> int:
    """Picks the run to count work in: the one at the opt shapes, unless that selected nothing and others did."""

    def empty_tensors(run: int) -> int:
        return sum(0 in shape for shape in observations[run].values())

    return min([at_opt, *range(len(observations))], key=empty_tensors)


def _declare_fixed_sizes(piece: ir.Model, profiles: Sequence[Profile], inner: Sequence[ir.Value]) -> None:
    """Declares the sizes of an engine's inner inputs that no profile varies. TensorRT needs those of channels."""
    for value, copy in zip(inner, piece.graph.inputs, strict=True):
        if not value.is_graph_input():
            bounds = [
                bound for profile in profiles for span in [profile[str(value.name)]] for bound in (span.min, span.max)
            ]
            copy.shape = ir.Shape([axis[0] if len(set(axis)) == 1 else None for axis in zip(*bounds, strict=True)])
