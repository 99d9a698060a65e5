"""Works out from a run's record how much GPU memory its model takes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pipeline.core.record.memory import GpuMemory, added
from pipeline.core.record.parts import ON_CPU
from pipeline.core.record.run import RunRecord
from pipeline.core.signature import shapes
from pipeline.core.signature.info import UNNAMED, TensorInfo
from pipeline.core.signature.shapes import Point


def memory_of(record: RunRecord) -> GpuMemory | None:
    """Returns the memory as it was measured, or else the least that it can be. None if no graph was prepared."""
    if record.build.facts is None:
        return None
    if record.layout is None:
        measured = record.benchmark.facts.gpu_memory if record.benchmark.facts else None
        return measured or _known_unmeasured(record)
    engines = [part for part in record.parts.values() if part.build.reason != ON_CPU]
    total = added(memory_of(part) or GpuMemory(0, 0, 0, measured=False) for part in engines)
    return _of_generation(record, engines, total.weights) if record.layout.generation else total


def _of_generation(record: RunRecord, parts: Sequence[RunRecord], weights: int) -> GpuMemory:
    """Counts a full batch of prompts. The engines of a generation share their tensors and one scratch buffer."""
    assert record.layout and record.layout.generation
    layout = record.layout.generation
    cache_outputs = frozenset(cache.output for cache in layout.caches)
    buffers = max(_known_buffers(part, without=cache_outputs) for part in parts)
    if (timed := record.benchmark.facts) is None:
        return GpuMemory(weights, 0, buffers, measured=False)
    scratch = [
        part.benchmark.facts.memory_bytes["scratch"] // part.benchmark.facts.method.streams
        for part in parts
        if part.benchmark.facts
    ]
    of_one_prompt = timed.memory_bytes
    return GpuMemory(
        weights,
        max([of_one_prompt["scratch"], *scratch]),
        max(buffers, of_one_prompt["buffers"] * layout.max_batch),
        contexts=of_one_prompt.get("contexts", 0),
    )


def _known_unmeasured(record: RunRecord) -> GpuMemory:
    """Counts the plans and the buffers. Only the GPU that runs an engine can tell its scratch memory."""
    build = record.build.facts
    assert build
    weights = (build.engine_bytes or 0) + (build.uncrowded.engine_bytes if build.uncrowded else 0)
    engines, streams = 2 if build.uncrowded else 1, record.runtime.streams if record.runtime else 1
    return GpuMemory(weights, 0, _known_buffers(record) * streams * engines, measured=False)


def _known_buffers(record: RunRecord, without: frozenset[str] = frozenset()) -> int:
    """Returns the least size of one stream's inputs and outputs at the largest shapes. It is 0 for a supplied plan."""
    build, parsed = record.build.facts, record.parse.facts
    if not (build and parsed and build.inputs and build.outputs):
        return 0
    outputs = [tensor for tensor in build.outputs if tensor.name not in without]
    largest = (shapes.corner(profile, "max") for profile in build.profiles or parsed.profiles)
    return max((_bytes_at(point, build.inputs, outputs) for point in largest), default=0)


def _bytes_at(point: Point, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> int:
    """Adds up the tensors' sizes. An output's dimension that no input shares counts as 1."""
    inputs = [tensor for tensor in inputs if not tensor.is_shape_tensor and tensor.name in point]
    sizes = {name: size for tensor in inputs for name, size in zip(tensor.shape, point[tensor.name], strict=False)}
    sizes.pop(UNNAMED, None)
    return sum(tensor.item_bytes * math.prod(point[tensor.name]) for tensor in inputs) + sum(
        tensor.item_bytes * math.prod(sizes.get(size, 1) if isinstance(size, str) else size for size in tensor.shape)
        for tensor in outputs
    )
