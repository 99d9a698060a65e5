"""Checks embeddings and hidden states, in which every vector must point the same way."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pipeline.graph.execution.synthetic import Arrays
from pipeline.verify.metrics.base import Metric, MetricState, OutputContext, OutputSamples, ignored_key
from pipeline.verify.metrics.tensor_errors import Tolerance, difference, magnitude

_LEAST_WIDTH = 16
_NORMS = frozenset({"LayerNormalization", "SkipLayerNormalization", "RMSNormalization", "LpNormalization"})
_EMPTY = 1e-3  # a vector this much shorter than the longest has no direction to speak of


@dataclass(frozen=True)
class EmbeddingMetric(Metric):
    """Compares vectors by their cosine similarity."""

    reads_min_agreement: bool = True  # not where that limit is for another output's answers

    task = "embeddings"
    limits = ("min_agreement",)

    @classmethod
    def find(cls, output: OutputSamples, context: OutputContext) -> Metric | None:
        if not output.is_float or not output.shape or not output.values[0].size:
            return None
        vectors, ending = _vectors(output.values[0]), output.ending
        if context.declared:
            return cls((output.name,)) if vectors.shape[1] > 1 else None
        if vectors.shape[1] < _LEAST_WIDTH or sum(size > 1 for size in output.shape[1:]) > 2 or output.named("logit"):
            return None
        pooled = ending.pooled not in ("", "Conv") and len(vectors) == output.shape[0]
        named = output.named("embed|feat|hidden|pool|descriptor") and ending.op != "Softmax"
        unit = np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=0.002) and not output.sums_to_one(-1)
        is_map = len(output.shape) > 3 and len(vectors) > output.shape[0]
        is_known = pooled or unit or ending.op in _NORMS
        return cls((output.name,), guessed=not is_known) if not is_map and (is_known or named) else None

    def count_batch(self, expected: Arrays, actual: Arrays, feeds: Arrays, tolerance: Tolerance) -> MetricState:
        (name,) = self.outputs
        state = MetricState.of(difference(name, expected[name], actual[name], magnitude(expected[name])))
        expected_vectors, actual_vectors = (_vectors(side[name]).astype(np.float64) for side in (expected, actual))
        lengths = np.linalg.norm(expected_vectors, axis=1), np.linalg.norm(actual_vectors, axis=1)
        real = np.maximum(*lengths) > _EMPTY * lengths[0].max(initial=0)
        cosines = (
            np.einsum("ij,ij->i", expected_vectors, actual_vectors)[real]
            / np.maximum(lengths[0] * lengths[1], 1e-300)[real]
        )
        ignored = expected.get(ignored_key(name))
        state.counts["vectors"] = len(expected_vectors) - (
            0 if ignored is None else int(_vectors(ignored).all(axis=1).sum())
        )
        state.lowest["cosine"] = float(cosines.min(initial=1))
        return state

    def problem(self, state: MetricState, tolerance: Tolerance) -> str | None:
        is_set = self.reads_min_agreement and "min_agreement" in tolerance.asked
        least = tolerance.min_agreement if is_set else tolerance.min_cosine
        if least is None or state.lowest.get("cosine", 1) >= least - 1e-9:
            return None
        return f"points another way: cosine {state.lowest['cosine']:.5f}, limit {least:g}"

    def summary(self, state: MetricState) -> str:
        return f"cosine {state.lowest.get('cosine', 1):.5f} or more on {state.counts['vectors']:.0f} vectors"

    def figures(self, state: MetricState) -> Mapping[str, float]:
        return {"min_cosine": state.lowest.get("cosine", 1.0)}


def _vectors(array: np.ndarray) -> np.ndarray:
    """Returns the vectors along the last axis, or along the channels of a pooled NCHW map."""
    pooled = array.ndim > 2 and array.shape[-1] == 1
    return array.reshape(len(array), -1) if pooled else array.reshape(-1, array.shape[-1])
