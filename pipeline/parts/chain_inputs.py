"""Records what each part of a chain is fed, and completes the parts' profiles from that."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.cache import keys
from pipeline.config.precision import QUANTIZED
from pipeline.config.settings import Settings
from pipeline.core.errors import InputError
from pipeline.core.record.parts import ChainLayout
from pipeline.core.signature import shapes
from pipeline.core.signature.shapes import Profile
from pipeline.core.units import GIB, MIB
from pipeline.data.user_data import UserData
from pipeline.job_context import JobContext
from pipeline.parts import cpu_parts, part_settings, recording
from pipeline.parts.cpu_parts import SavedGraph
from pipeline.parts.multipart_model import Part
from pipeline.sources import profile_resolution
from pipeline.sources.samples import Samples

if TYPE_CHECKING:
    import numpy as np

    from pipeline.data.input_cases import Case
    from pipeline.data.recorded_calls import RecordedCall

# Inner tensors can be far larger than the model's inputs. Past these sizes, further random draws are left out.
_MOST_VERIFIED_BYTES = 256 * MIB
_MOST_CALIBRATED_BYTES = 2 * GIB


@dataclass(frozen=True)
class _ChainSpec:
    """Holds what decides the calls of a chain's parts on some inputs."""

    samples: Samples
    layout: str  # as text
    graphs: tuple[SavedGraph, ...]  # in running order
    profiles: tuple[tuple[Profile, ...], ...]  # those that each part was given


@dataclass(frozen=True)
class _CalibrationSpec:
    chain: _ChainSpec
    data: UserData
    batches: int


@dataclass(frozen=True)
class _PartSizes:
    profiles: dict[str, tuple[Profile, ...]]  # of the engines
    multiply_adds: dict[str, int]  # of the others


def complete(
    pieces: Sequence[Part], layout: ChainLayout, samples: Samples, settings: Settings, context: JobContext
) -> list[Part]:
    """Returns the parts in running order, with their calls, their profiles and their cost."""
    parts = sorted(pieces, key=lambda part: [step.part for step in layout.steps].index(part.name))
    graphs = {part.name: cpu_parts.read(part.onnx, context) for part in parts}
    stated = {part.name: _stated_profiles(part, graphs[part.name], settings) for part in parts}
    spec = _ChainSpec(samples, repr(layout), tuple(graphs.values()), tuple(stated.values()))
    chain = _RecordedChain(layout, graphs, stated, context)
    calls = recording.record(spec, lambda: chain.calls(_opt_first(samples), _MOST_VERIFIED_BYTES), context)
    calibration: Mapping[str, Path] = {}
    if settings.calibration.data and _may_calibrate(parts, settings):
        data, batches = context.data_at(settings.calibration.data, None), settings.calibration.batches
        calibration = recording.record(
            _CalibrationSpec(spec, data, batches),
            lambda: chain.calls(_calibration_cases(samples, data, batches, context), _MOST_CALIBRATED_BYTES),
            context,
        )

    def measure(folder: Path) -> _PartSizes:
        from pipeline.parts import chain_sizes

        sizes = chain_sizes.ChainSizes(layout, graphs, calls, samples)
        return _PartSizes(
            {part.name: sizes.profiles(part.name, stated[part.name]) for part in parts if part.runtime == "tensorrt"},
            {part.name: sizes.multiply_adds(part.name) for part in parts if part.runtime == "onnxruntime"},
        )

    sizes = keys.get_or_create(context.store, "chains", spec, _PartSizes, measure).value
    return [
        dataclasses.replace(
            part,
            profiles=sizes.profiles.get(part.name, ()),
            verify_calls=calls.get(part.name),
            calibration_calls=calibration.get(part.name),
            multiply_adds=sizes.multiply_adds.get(part.name) if part.multiply_adds is None else part.multiply_adds,
        )
        for part in parts
    ]


def _stated_profiles(part: Part, graph: SavedGraph, settings: Settings) -> tuple[Profile, ...]:
    """Returns the profiles that the user gave a part which the pipeline made, or else those that it came with."""
    entry = (settings.model.parts or {}).get(part.name)
    asked = entry.profiles if entry and entry.profiles and not entry.onnx else part.profiles
    return tuple(shapes.by_input(graph.info.inputs, profile) for profile in asked)


def _may_calibrate(parts: Sequence[Part], settings: Settings) -> bool:
    precisions = [part_settings.precision_of(part.name, settings) for part in parts]
    return not set(QUANTIZED).isdisjoint([*precisions, *(settings.tuning.precisions if settings.tune else ())])


def _opt_first(samples: Samples) -> list[Case]:
    """Returns the cases with one at the first opt in front, since a part takes its own opt from its first call."""
    return sorted(samples.cases, key=lambda case: case.point != samples.source.opt)


def _calibration_cases(samples: Samples, data: UserData, batches: int, context: JobContext) -> Iterator[Case]:
    from pipeline.data import batching
    from pipeline.data.input_cases import Case

    source = samples.source
    reader = batching.DataLoader(
        data.listing,
        source.info.inputs,
        source.opt,
        source.preprocess,
        warn=context.warn,
        processor=source.processor,
        profiles=source.profiles,
    )
    taken = itertools.islice(batching.calibration_batches(reader, hold_out=samples.held_out), batches)
    batched = (reader.padding.in_a_profile(feeds, source.profiles) or feeds for feeds in taken)
    return (Case(f"calibration batch {number}", {}, feeds, real=True) for number, feeds in enumerate(batched))


@dataclass(frozen=True)
class _RecordedChain:
    """Runs the parts' own files on onnxruntime, and reports each call."""

    layout: ChainLayout
    graphs: Mapping[str, SavedGraph]
    stated: Mapping[str, Sequence[Profile]]
    context: JobContext

    def calls(self, cases: Iterable[Case], most_bytes: int) -> Iterator[tuple[str, RecordedCall]]:
        """Yields the calls of each case. Past `most_bytes`, only those of picked cases and of new shapes."""
        from pipeline.data.recorded_calls import RecordedCall
        from pipeline.graph.execution import cpu
        from pipeline.runtime import chain_steps

        size_bytes, seen = 0, []
        with contextlib.ExitStack() as stack:
            runners = {name: stack.enter_context(cpu.open_file(graph.file.path)) for name, graph in self.graphs.items()}
            for number, case in enumerate(cases):
                if size_bytes > most_bytes and case.real and not case.picked and case.point in seen:
                    continue
                seen.append(case.point)
                self.context.progress("recording the parts' inputs", number, None)
                tensors = dict(case.feeds)
                for step in chain_steps.due(self.layout, tensors):
                    feeds = {name: tensors[name] for name in step.inputs}
                    arrays = {name: value for name, value in feeds.items() if _is_numeric(value)}
                    if self._is_in_a_profile(step.part, arrays):
                        size_bytes += sum(array.nbytes for array in arrays.values())
                        yield step.part, RecordedCall(case.label, arrays, case.real, case.samples, case.fresh)
                    elif not step.cpu_graph:
                        raise self._outside_profiles(step.part, case, arrays)
                    tensors |= runners[step.part](feeds)

    def _point(self, part: str, feeds: Mapping[str, np.ndarray]) -> shapes.Point:
        as_values = profile_resolution.given_as_values(self.graphs[part].info.inputs, self.stated[part])
        return {
            name: tuple(array.reshape(-1).tolist()) if name in as_values else array.shape
            for name, array in feeds.items()
        }

    def _is_in_a_profile(self, part: str, feeds: Mapping[str, np.ndarray]) -> bool:
        point = self._point(part, feeds)
        return not self.stated[part] or any(shapes.holds(profile, point) for profile in self.stated[part])

    def _outside_profiles(self, part: str, case: Case, feeds: Mapping[str, np.ndarray]) -> InputError:
        return InputError(
            f"on {case.label}, part '{part}' is fed {shapes.describe(self._point(part, feeds))}, which none of its "
            "profiles allows.",
            f"widen model.parts.{part}.profiles, or leave them out so that they follow from the model's inputs.",
        )


def _is_numeric(value: Any) -> bool:
    """Tells whether a value is an array of numbers. Steps on onnxruntime may also pass lists and strings."""
    return not isinstance(value, list | dict) and value.dtype.kind not in "OUS"
