"""Checks that a tagger finds the same entities, by their F1 against the source model's."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pipeline.graph.execution.synthetic import Arrays
from pipeline.verify.metrics import padding
from pipeline.verify.metrics.base import LEAST_ANSWERS, Metric, MetricState, OutputContext, OutputSamples
from pipeline.verify.metrics.groups import LEAST_EXAMPLES
from pipeline.verify.metrics.tensor_errors import Tolerance
from pipeline.verify.metrics.tokens import SequenceMetric, commonest_label
from pipeline.verify.metrics.vocabulary import TaskVocabulary

OUTSIDE = "O"
_ENOUGH_TYPES = 10
_SOURCE_GROUP = "entities of type "


class Entity(NamedTuple):
    """Holds an entity's type, and its first and last token."""

    kind: str
    start: int
    end: int


def decode_entities(tags: Sequence[str]) -> list[Entity]:
    """Groups one sample's tags into entities. It reads BIO, BIOES and BILOU tags, and types without a prefix.

    An inside tag that continues nothing starts an entity, as in the scoring of CoNLL.
    """
    entities: list[Entity] = []
    is_open = False
    for position, tag in enumerate(tags):
        prefix, kind = _split_tag(tag)
        if tag == OUTSIDE:
            is_open = False
            continue
        if is_open and prefix in "IEL" and entities[-1].kind == kind:
            entities[-1] = entities[-1]._replace(end=position)
        else:
            entities.append(Entity(kind, position, position))
        is_open = prefix in "BI"
    return entities


def _split_tag(tag: str) -> tuple[str, str]:
    match = re.fullmatch(r"([BIESLU])(?:[-_](.+))?", tag)
    return (match[1], match[2] or "entity") if match else ("I", tag)


@dataclass(frozen=True)
class EntityMetric(SequenceMetric):
    """Compares entities, each of which must keep its type and both of its ends."""

    tags: tuple[str, ...] = ()  # by class number
    markers: tuple[int, ...] = ()  # the tokens that a tokenizer puts around a text, whose tags were never trained

    task = "entities"

    @classmethod
    def find(cls, output: OutputSamples, context: OutputContext) -> Metric | None:
        if not isinstance(metric := super().find(output, context), cls):
            return None
        vocabulary, classes = TaskVocabulary.load(context.processor_folder), range(output.shape[-1])
        tags = [vocabulary.class_names.get(number, f"LABEL_{number}") for number in classes]
        if all(tag.startswith("LABEL_") for tag in tags):  # which is what transformers calls a class without a name
            outside = commonest_label(output, context.feeds)
            tags = [OUTSIDE if number == outside else str(number) for number in classes]
        markers = tuple(token for token in (vocabulary.start, vocabulary.separator) if token is not None)
        return replace(metric, tags=tuple(tags), markers=markers)

    def count_batch(self, expected: Arrays, actual: Arrays, feeds: Arrays, tolerance: Tolerance) -> MetricState:
        state, labels = self.compare_positions(expected, actual, tolerance)
        tokens = padding.token_table(feeds, "input_ids", labels.counted.shape)
        counted = labels.counted if tokens is None else labels.counted & ~np.isin(tokens, self.markers)
        for row, is_text in enumerate(counted):
            source, reported, untied = (
                set(decode_entities([self.tags[label] if label >= 0 else OUTSIDE for label in side.tolist()]))
                for side in np.where(is_text, [labels.best[row], labels.picked[row], labels.untied[row]], -1)
            )
            state.counts["source"] += len(source)
            state.counts["reported"] += len(reported)
            state.counts["same"] += len(source & reported)
            state.answer("entities", 2 * len(source & untied), len(source) + len(untied))
            for entity in sorted(source):
                state.count_group(f"{_SOURCE_GROUP}{entity.kind}", entity in untied, 1)
            for entity in sorted(untied):
                state.count_group(f"its reports of type {entity.kind}", entity in source, 1)
        return state

    def summary(self, state: MetricState) -> str:
        if not state.counts["source"] + state.counts["reported"]:
            return "no entities on either side"
        f1, untied_f1 = _f1(state), 1.0 if state.agreement is None else state.agreement
        ties = f" ({untied_f1:.3f} apart from near ties)" if untied_f1 > f1 + 1e-9 else ""
        counts = f"{state.counts['same']:.0f} of {state.counts['source']:.0f} entities"
        extra = state.counts["reported"] - state.counts["same"]
        return f"F1 {f1:.3f}{ties}, with {counts} the same" + (f" and {extra:.0f} new" if extra else "")

    def caveat(self, state: MetricState) -> str | None:
        return None if state.counts["source"] else "the source model finds no entities"

    def shortfall(self, state: MetricState) -> str | None:
        """Asks for enough entities, and for half of the model's types, up to ten."""
        name, total = self.outputs[0], state.counts["source"]
        if total < LEAST_ANSWERS:
            return f"the check saw only {total:.0f} of the {LEAST_ANSWERS} entities that it needs in '{name}'"
        kinds = {_split_tag(tag)[1] for tag in self.tags if tag != OUTSIDE}
        rare = sorted(kind for kind in kinds if state.groups.get(f"{_SOURCE_GROUP}{kind}", (0, 0))[1] < LEAST_EXAMPLES)
        seen, needed = len(kinds) - len(rare), min((len(kinds) + 1) // 2, _ENOUGH_TYPES)
        if seen >= needed:
            return None
        return (
            f"the check saw only {seen} of the entity types of '{name}' at least {LEAST_EXAMPLES} times, and needs "
            f"{needed} (too rare: {', '.join(rare[:_ENOUGH_TYPES])})"
        )

    def figures(self, state: MetricState) -> Mapping[str, float]:
        return {"entity_f1": _f1(state)} if state.counts["source"] + state.counts["reported"] else {}


def _f1(state: MetricState) -> float:
    return 2 * state.counts["same"] / (state.counts["source"] + state.counts["reported"])
