"""Looks for the fewest nodes to leave in fp16, after a quantized graph fails verification.

The nodes are ranked, and their number is chosen, on other samples than the verdict's. A search that stopped at the
fewest nodes that pass on the verdict's own samples would fit their noise, and report more accuracy than new data gets.
"""

from __future__ import annotations

import dataclasses
import functools
import logging

from pipeline.build import conversion
from pipeline.graph.precision import quantize, sensitivity
from pipeline.verify import reference
from pipeline.verify.repair import precision_fixes, ranking
from pipeline.verify.repair.trial_runner import TrialRunner, with_margin
from pipeline.verify.verdict import Comparator

log = logging.getLogger(__name__)


def nodes_to_skip(probes: TrialRunner, case: int) -> list[str]:
    """Names the nodes. Empty where nothing is quantized, where the trials run out, or where only fp16 would pass."""
    graph = probes.engine_spec.graph
    if not graph.prepared.conversion.quantized:
        return []
    held_apart = _judge_of_other_samples(probes)
    searcher = with_margin(held_apart or probes.comparator)
    if held_apart:
        case = next((index for index, other in enumerate(held_apart.reference.cases) if other.real), 0)
    shares = _ranked(probes, searcher, case)
    names, errors = list(shares), list(shares.values())

    def passes(comparator: Comparator, count: int) -> bool:
        probes.context.progress(f"trying {count} of {len(names)} nodes in fp16", 0, None)
        passed = probes.passes(
            precision_fixes.pinned(graph.spec, precision_fixes.UNQUANTIZED, names[:count]), comparator
        )
        samples = "verdict's" if comparator is probes.comparator else "search's"
        log.info("With %d nodes in fp16 it %s on the %s samples.", count, "passes" if passed else "fails", samples)
        return passed

    count = ranking.fewest(errors, functools.partial(passes, searcher), probes.limit)
    if count and (not held_apart or (probes.limit.start_trial() and passes(probes.comparator, count))):
        return names[:count]
    # The verdict's samples can only refuse a count. The next is a long step further, and none is taken back.
    verdict = functools.partial(passes, probes.comparator)
    return names[: ranking.fewest(errors, verdict, probes.limit, above=count, refinements=0)]


def has_other_samples(comparator: Comparator) -> bool:
    """Says whether the user gave samples that the verdict does not draw."""
    return comparator.reference.spec.samples.for_search() is not None


def _judge_of_other_samples(probes: TrialRunner) -> Comparator | None:
    comparator = probes.comparator
    samples = comparator.reference.spec.samples.for_search()
    if samples is None:
        return None
    purpose, limits = comparator.purpose, comparator.tolerance
    if purpose.labels and samples.labels is None:
        # Accuracy cannot drop by more than the share of answers that change.
        purpose = dataclasses.replace(purpose, labels=None, metric=None)
        if limits.max_drop is not None:
            least = max(limits.min_agreement or 0.0, 1 - limits.max_drop, 0.0)
            asked = tuple(name for name in limits.asked if name != "max_drop")
            limits = dataclasses.replace(limits, max_drop=None, min_agreement=least, asked=asked)
    return Comparator(reference.get_or_create(samples, probes.context), limits, purpose)


def _ranked(probes: TrialRunner, comparator: Comparator, case: int) -> dict[str, float]:
    spec, quantized = probes.engine_spec.graph.spec, set(probes.engine_spec.graph.prepared.conversion.quantized or ())
    model = quantize.prepared(probes.base.clone())
    nodes = [node for node in model.graph if node.name in quantized]
    work = {name: count for name, count in ranking.multiply_adds(probes, model).items() if name in quantized}
    measured = sensitivity.measure(
        model,
        nodes,
        precision=spec.precision,
        calibrated=conversion.calibrated(spec),
        feeds=ranking.feeds_to_rank_on(comparator, case),
        error=functools.partial(ranking.squared_errors, comparator),
    )
    return ranking.rank(probes, measured, work)
