"""Ranks parts of a graph by the error that they add for the work that they do, and finds how many need more bits."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from pipeline.core.trials import TrialLimit
from pipeline.graph.analysis import cost, static_shapes
from pipeline.graph.edit import all_nodes
from pipeline.graph.execution.synthetic import Arrays
from pipeline.graph.vision.boxes import Boxes, overlap
from pipeline.verify.metrics.detections import DetectionMetric
from pipeline.verify.metrics.tensor_errors import comparison_problem, without_shared_gaps
from pipeline.verify.metrics.tensors import TensorMetric
from pipeline.verify.repair.trial_runner import TrialRunner
from pipeline.verify.verdict import Comparator

log = logging.getLogger(__name__)
_SAMPLES_TO_RANK = 4
_LIKELY = 0.1  # the score from which a detector's candidate counts
_MOST_CANDIDATES = 200
_CASTS = 0.25  # what a part in a wider type costs in conversions around it, as a share of the average part's work


def multiply_adds(trials: TrialRunner, model: ir.Model) -> dict[str, int]:
    """Counts each node's work at the first profile's opt shapes."""
    source = trials.graph.source
    tensors = static_shapes.propagate(model, source.opt, source.shape_tensors)
    return {str(node.name): cost.multiply_adds(node, tensors) for node in all_nodes(model.graph)}


def rank(
    trials: TrialRunner, measured: Iterable[tuple[str, np.ndarray]], work: Mapping[str, float]
) -> dict[str, float]:
    """Gives each part's share of the error, in the order in which to widen them. Empty if the time runs out."""
    errors = {}
    for name, error in measured:
        if not trials.limit.in_time():
            return {}
        errors[name] = error
        trials.context.progress("measuring the error that each part of the graph adds", len(errors), len(work))
    if not errors:
        return {}
    table = np.array(list(errors.values()))
    shares = dict(zip(errors, (table / np.maximum(table.sum(axis=0), 1e-30)).sum(axis=1).tolist(), strict=True))
    casts = _CASTS * sum(work.values()) / len(work) or 1
    ranked = sorted(shares, key=lambda name: -shares[name] / (work[name] + casts))
    log.info("Share of the error, by part: %s", ", ".join(f"{name} {shares[name]:.2g}" for name in ranked))
    return {name: shares[name] for name in ranked}


def next_count(errors: Sequence[float], failing: int) -> int:
    """Gives the count of parts to try next. It cuts the squared error that is left to a third, or else doubles."""
    left = np.cumsum([*errors, 0.0][::-1])[::-1]
    enough = int(np.argmax(left <= left[failing] / 3))
    return min(len(errors) - 1, max(failing + 1, enough, 2 * failing))


def fewest(
    errors: Sequence[float], passes: Callable[[int], bool], limit: TrialLimit, *, above: int = 0, refinements: int = 8
) -> int:
    """Finds how many of the first parts must be widened: more than `above`, and 0 if only all of them would do.

    Once a count passes, up to `refinements` steps of bisection take back what they can.
    """
    failing, passing = above, 0
    while not passing and failing < len(errors) - 1 and limit.start_trial():
        count = next_count(errors, failing)
        failing, passing = (failing, count) if passes(count) else (count, 0)
    for _ in range(refinements):
        if passing - failing <= 1 or not limit.start_trial():
            break
        count = (failing + passing) // 2
        failing, passing = (failing, count) if passes(count) else (count, passing)
    return passing


def feeds_to_rank_on(comparator: Comparator, first: int) -> list[Arrays]:
    """Takes this case, and then real ones, until they hold a few samples."""
    cases = comparator.reference.cases
    feeds, samples = [], 0
    for case in (cases[first], *(case for case in cases if case.real and case is not cases[first])):
        if samples < _SAMPLES_TO_RANK:
            feeds.append(case.feeds)
            samples += case.samples
    return feeds


def squared_errors(comparator: Comparator, expected: Arrays, actual: Arrays, feeds: Arrays) -> tuple[float, float]:
    """Gives the squared error of the outputs as their metrics weigh it, and that of a detector's likely objects.

    The first loses the objects among thousands of empty rows.
    """
    pairs = {name: without_shared_gaps(expected[name], actual[name]) for name in expected}
    expected, actual = ({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))
    overall = objects = 0.0
    metrics = [metric for metric in comparator.rules.metrics if set(metric.outputs) <= set(expected)]
    # Outputs that are made outside the graph at hand, as by postprocessing, have no metric here.
    for metric in metrics or [TensorMetric((name,)) for name in expected]:
        if any(
            comparison_problem(expected[name], actual[name], any_length=metric.any_length) for name in metric.outputs
        ):
            overall += 1
            continue
        state = metric.count_batch(expected, actual, feeds, comparator.tolerance)
        overall += sum(squares.rms**2 for squares in state.squares.values())
        if not state.squares:  # whole numbers, of which it has the share that changed
            overall += sum(difference.max_error or 0.0 for difference in state.differences)
        if isinstance(metric, DetectionMetric):
            sides = metric.head.decode(expected, _LIKELY), metric.head.decode(actual, _LIKELY / 4)
            objects += sum(_moved(source_boxes, trial_boxes) for source_boxes, trial_boxes in zip(*sides, strict=True))
    return overall, objects


def _moved(source_boxes: Boxes, trial_boxes: Boxes) -> float:
    """Sums the squared distance of each candidate from its nearest counterpart, in score and overlap."""
    total, best = 0.0, source_boxes.take(slice(_MOST_CANDIDATES))
    for box, score, label in zip(best.corners, best.scores, best.labels, strict=True):
        alike = trial_boxes.take(trial_boxes.labels == label)
        distances = (alike.scores - score) ** 2 + (score * (1 - overlap(box, alike.corners))) ** 2
        total += float(distances.min(initial=score**2))
    return total
