"""Provides oNNX's own operator tests, in the form in which an exporter would have written them."""

from __future__ import annotations

import itertools
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

_TYPES = (
    *(TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BOOL),
    *(TensorProto.INT8, TensorProto.UINT8, TensorProto.INT32, TensorProto.INT64),
)
_MOST_PARAMETER_ELEMENTS = 10


@dataclass(frozen=True)
class NodeTest:
    """Holds one operator test's model, inputs and expected outputs."""

    name: str
    op: str
    model: bytes
    feeds: dict[str, np.ndarray]
    expected: dict[str, np.ndarray]

    def mismatch(self, outputs: dict[str, np.ndarray]) -> str | None:
        """Describes the first output that differs from what the test expects, or returns None.

        Integers must be equal. Floats get the tests' own relative limit, and a floor for sums that cancel.
        """
        for name, expected in self.expected.items():
            actual = outputs.get(name)
            if actual is None or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
                description = "missing" if actual is None else f"{actual.dtype} {actual.shape}"
                return f"'{name}' is {description}, not {expected.dtype} {expected.shape}"
            same = actual == expected
            if expected.dtype.kind == "f":
                scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
                floor = scale * (2e-3 if expected.dtype == np.float16 else 1e-5)
                same = np.isclose(actual.astype(float), expected.astype(float), 1e-3, floor + 1e-7, equal_nan=True)
            if not np.all(same):
                at, share = int(np.argmin(same)), f"{np.size(same) - np.sum(same)} of {np.size(same)}"
                return f"'{name}' differs in {share} elements, first {actual.flat[at]} for {expected.flat[at]}"
        return None


def collect(per_operator: int | None = None) -> list[NodeTest]:
    """Returns the first tests by name of each standard operator, of those with fixed results in TensorRT's types."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tests = [_converted(case) for case in collect_testcases(None) if _is_eligible(case)]
    groups = itertools.groupby(sorted(tests, key=lambda test: (test.op, test.name)), lambda test: test.op)
    return [test for _, group in groups for test in itertools.islice(group, per_operator)]


def _is_eligible(case: Any) -> bool:
    graph = case.model.graph
    if len(graph.node) != 1 or graph.node[0].domain or "_expanded" in case.name:
        return False
    is_random = graph.node[0].op_type.startswith(("Random", "Bernoulli")) or "training_dropout" in case.name
    return not is_random and all(value.type.tensor_type.elem_type in _TYPES for value in (*graph.input, *graph.output))


def _converted(case: Any) -> NodeTest:
    """Makes a constant of every short list but the first input, since the tests feed even axes and sizes."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    graph = model.graph
    feeds, expected = (
        {
            value.name: onnx.numpy_helper.to_array(data) if isinstance(data, TensorProto) else np.asarray(data)
            for value, data in zip(values, arrays, strict=True)
        }
        for values, arrays in zip((graph.input, graph.output), case.data_sets[0], strict=True)
    )
    for value in list(graph.input)[1:]:
        if feeds[value.name].ndim <= 1 and feeds[value.name].size <= _MOST_PARAMETER_ELEMENTS:
            graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop(value.name), value.name))
            graph.input.remove(value)
    return NodeTest(case.name.removeprefix("test_"), graph.node[0].op_type, model.SerializeToString(), feeds, expected)
