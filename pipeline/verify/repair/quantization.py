"""Looks for the fewest nodes to give more bits, after a quantized graph fails verification.

The nodes are ranked, and their number is chosen, on other samples than the verdict's. A search that stopped at the
fewest nodes that pass on the verdict's own samples would fit their noise, and report more accuracy than new data gets.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence

from pipeline.build import conversion, int4_weights
from pipeline.config.settings import Settings
from pipeline.graph.edit import DT
from pipeline.graph.precision import quantize, sensitivity, weight_only
from pipeline.graph.precision.retype import retype
from pipeline.verify import reference
from pipeline.verify.repair import precision_fixes, ranking
from pipeline.verify.repair.trial_runner import TrialRunner, with_margin
from pipeline.verify.verdict import Comparator

log = logging.getLogger(__name__)


def nodes_to_widen(trials: TrialRunner, case: int) -> tuple[str, list[str]]:
    """Returns a setting, and the nodes to add to it. There are none if the trials run out, or only fp16 would do.

    int4 gives the nodes 8-bit weights, unless the model fails even with all of its weights in 8 bits.
    """
    quantized = list(trials.graph.conversion.quantized or ())
    if not quantized:
        return precision_fixes.UNQUANTIZED, []
    if trials.graph.spec.int4 and trials.limit.start_trial():
        trials.context.progress("trying all weights in 8 bits", 0, None)
        if trials.passes(precision_fixes.with_int8_nodes(trials.settings, quantized)):
            return precision_fixes.EIGHT_BIT, _fewest(trials, case, precision_fixes.with_int8_nodes) or quantized
    return precision_fixes.UNQUANTIZED, _fewest(trials, case, precision_fixes.with_unquantized_nodes)


def _fewest(trials: TrialRunner, case: int, widen: Callable[[Settings, Sequence[str]], Settings]) -> list[str]:
    on_other_samples = _comparator_of_other_samples(trials)
    search_comparator = with_margin(on_other_samples or trials.comparator)
    if on_other_samples:
        case = next((index for index, other in enumerate(on_other_samples.reference.cases) if other.real), 0)
    shares = (_ranked_weights if trials.graph.spec.int4 else _ranked)(trials, search_comparator, case)
    names, errors = list(shares), list(shares.values())

    def passes(comparator: Comparator, count: int) -> bool:
        trials.context.progress(f"trying {count} of {len(names)} nodes with more bits", 0, None)
        passed = trials.passes(widen(trials.settings, names[:count]), comparator)
        samples = "verdict's" if comparator is trials.comparator else "search's"
        log.info("With %d wider nodes it %s on the %s samples.", count, "passes" if passed else "fails", samples)
        return passed

    count = ranking.fewest(errors, functools.partial(passes, search_comparator), trials.limit)
    if count and (not on_other_samples or (trials.limit.start_trial() and passes(trials.comparator, count))):
        return names[:count]
    # The verdict's samples can only refuse a count. The next is a long step further, and none is taken back.
    verdict = functools.partial(passes, trials.comparator)
    return names[: ranking.fewest(errors, verdict, trials.limit, above=count, refinements=0)]


def has_other_samples(comparator: Comparator) -> bool:
    """Says whether the user gave samples that the verdict does not draw."""
    return comparator.reference.spec.samples.for_search() is not None


def _comparator_of_other_samples(trials: TrialRunner) -> Comparator | None:
    comparator = trials.comparator
    samples = comparator.reference.spec.samples.for_search()
    if samples is None:
        return None
    task, limits = comparator.purpose, comparator.tolerance
    if task.labels and samples.labels is None:
        # Accuracy cannot drop by more than the share of answers that change.
        task = dataclasses.replace(task, labels=None, metric=None)
        if limits.max_drop is not None:
            least = max(limits.min_agreement or 0.0, 1 - limits.max_drop, 0.0)
            asked = tuple(name for name in limits.asked if name != "max_drop")
            limits = dataclasses.replace(limits, max_drop=None, min_agreement=least, asked=asked)
    return Comparator(reference.get_or_create(samples, trials.context), limits, task)


def _ranked(trials: TrialRunner, comparator: Comparator, case: int) -> dict[str, float]:
    spec, quantized = trials.graph.spec, set(trials.graph.conversion.quantized or ())
    model = quantize.prepared(trials.base.clone())
    nodes = [node for node in model.graph if node.name in quantized]
    work = {name: count for name, count in ranking.multiply_adds(trials, model).items() if name in quantized}
    measured = sensitivity.measure(
        model,
        nodes,
        precision=spec.precision,
        calibrated=conversion.calibrated(spec),
        feeds=ranking.feeds_to_rank_on(comparator, case),
        error=functools.partial(ranking.squared_errors, comparator),
    )
    return ranking.rank(trials, measured, work)


def _ranked_weights(trials: TrialRunner, comparator: Comparator, case: int) -> dict[str, float]:
    """Ranks int4's matrices by their error for their size, since more bits cost memory and no arithmetic."""
    quantized = set(trials.graph.conversion.quantized or ())
    model = conversion.prepared_for_int4(trials.base.clone())
    retype(model, lambda node: DT.FLOAT)
    matrices = [matrix for matrix in weight_only.find(model) if matrix.name in quantized]
    sizes = {matrix.name: matrix.size for matrix in matrices}
    measured = sensitivity.measure_weights(
        model,
        int4_weights.in_4_bits(model, matrices, trials.graph.spec, trials.context),
        feeds=ranking.feeds_to_rank_on(comparator, case),
        error=functools.partial(ranking.squared_errors, comparator),
    )
    return ranking.rank(trials, measured, sizes)
