"""Finds out whether a text model gives the same results on padded inputs, so that the runtime may pad them.

An input named attention_mask promises that, but an export can ignore it, as when it averages over all positions. So
the graph is run with and without padding, in its own precision.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pipeline.cache import keys
from pipeline.core.signature.info import Shape
from pipeline.core.signature.shapes import ShapeRange
from pipeline.core.signature.token_padding import MASK, Axis, TokenPadding
from pipeline.job_context import JobContext
from pipeline.sources.source_model import SourceModel

if TYPE_CHECKING:
    from pipeline.graph.execution.cpu import Run

_LONGEST_CHECKED = 1024  # the CPU takes too long for more, so such a model's inputs are left as they are
_TOLERANCE = {"float32": 1e-4, "float64": 1e-4, "float16": 2e-3, "bfloat16": 1.6e-2}  # of the largest magnitude


@dataclass(frozen=True)
class _PaddingSpec:
    source: SourceModel


@dataclass(frozen=True)
class _Finding:
    padding: TokenPadding | None


def harmless_padding(source: SourceModel, context: JobContext) -> TokenPadding | None:
    """Returns how the model's inputs may be padded, or None if they are not tokens or padding changes a result."""
    if not _takes_only_tokens(source):
        return None

    def check(folder: object) -> _Finding:
        context.progress("testing whether padding changes the results", 0, None)
        return _Finding(_check(source))

    return keys.get_or_create(context.store, "padding_checks", _PaddingSpec(source), _Finding, check).value.padding


def _takes_only_tokens(source: SourceModel) -> bool:
    inputs = source.info.inputs
    if source.shape_tensors or not any(tensor.name == MASK for tensor in inputs):
        return False
    if not all(len(tensor.shape) == 2 and tensor.dtype in ("int32", "int64", "bool") for tensor in inputs):
        return False
    spans = [profile[MASK] for profile in source.profiles]
    return (
        all(span == profile[MASK] for profile in source.profiles for span in profile.values())
        and any(span.min[1] < span.max[1] for span in spans)
        and all(span.max[1] <= _LONGEST_CHECKED for span in spans)
    )


def _check(source: SourceModel) -> TokenPadding | None:
    from pipeline.graph.execution import cpu
    from pipeline.graph.vision.wrapping import wrap

    model = wrap(source.graph(), source.framing, {}) if source.framing else source.graph()
    trials = dict.fromkeys(trial for profile in source.profiles for trial in _trials(profile[MASK]))
    try:
        with cpu.open_model(model) as run:
            findings = [_compare(run, source, plain, padded) for plain, padded in trials]
    except cpu.CannotRunError:
        return None
    if not all(findings):
        return None
    outputs: dict[str, tuple[Axis, ...]] = {}
    for name in findings[0]:
        # Where a trial adds no rows, it cannot tell which axis is the batch.
        roles = [set(axis) - {"other"} for axis in zip(*(finding[name] for finding in findings), strict=True)]
        if any(len(role) > 1 for role in roles):
            return None
        outputs[name] = tuple(role.pop() if role else "other" for role in roles)
    return TokenPadding(outputs)


def _trials(span: ShapeRange) -> Iterator[tuple[Shape, Shape]]:
    """Yields a shape and a padded one: short with more rows, and then as long as the profile allows."""
    least_batch, shortest = max(span.min[0], 1), max(span.min[1], 1)
    batch = max(least_batch, min(2, span.max[0] - 1))
    length = max(shortest, min(11, span.max[1] - 1))
    yield (batch, length), (min(batch + 1, span.max[0]), min(length + 8, span.max[1]))
    yield (least_batch, max(shortest, span.max[1] // 2)), (least_batch, span.max[1])


def _compare(run: Run, source: SourceModel, plain: Shape, padded: Shape) -> dict[str, tuple[Axis, ...]]:
    """Returns what each axis of each output follows, or nothing if any output changes with the padding."""
    import numpy as np

    from pipeline.graph.execution import synthetic
    from pipeline.graph.execution.token_padding import pad_tokens, trim_output

    feeds = synthetic.feeds(source.info.inputs, {tensor.name: plain for tensor in source.info.inputs}, 0)
    feeds[MASK][...] = 1
    feeds[MASK][1:, (plain[1] + 1) // 2 :] = 0
    expected, results = run(feeds), run(pad_tokens(feeds, padded))
    axes = {}
    for name, array in expected.items():
        if (followed := _followed_axes(array.shape, results[name].shape, plain, padded)) is None:
            return {}
        trimmed = trim_output(results[name], followed, plain).astype(np.float64)
        limit = _TOLERANCE.get(array.dtype.name, 0) * np.abs(array.astype(np.float64)).max(initial=0)
        if not (np.abs(trimmed - array.astype(np.float64)) <= limit).all():
            return {}
        axes[name] = followed
    return axes


def _followed_axes(before: Shape, after: Shape, plain: Shape, padded: Shape) -> tuple[Axis, ...] | None:
    """Names each axis of an output by how it grew with the padding. None means that one grew in some other way."""
    names: Mapping[tuple[int, int], Axis] = {(plain[0], padded[0]): "batch", (plain[1], padded[1]): "length"}
    if len(before) != len(after) or len(names) < 2:
        return None
    growth = list(zip(before, after, strict=True))
    if any(old != new and (old, new) not in names for old, new in growth):
        return None
    return tuple("other" if old == new else names[old, new] for old, new in growth)
