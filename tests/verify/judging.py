"""Verdicts on arrays, with no model."""

import dataclasses

import numpy as np

from pipeline.data.input_cases import Case
from pipeline.verify import verdict_rules
from pipeline.verify.metrics.output_origins import OutputOrigin
from pipeline.verify.metrics.tensor_errors import TOLERANCES


def judge(expected, actual, precision="fp16", op="", task=None, feeds=None, ending=None, processor=None, **limits):
    """Each side is one case, as an array or as arrays by name, or a list of cases."""

    def listed(side):
        return [x if isinstance(x, dict) else {"y": x} for x in (side if isinstance(side, list) else [side])]

    expected, actual = listed(expected), listed(actual)
    sizes = [len(np.atleast_1d(next(iter(outputs.values())))) for outputs in expected]
    cases = [Case(f"case {index}", {}, feeds or {}, True, size, size) for index, size in enumerate(sizes)]
    endings = dict.fromkeys(expected[0], ending or OutputOrigin(op))
    tolerance = dataclasses.replace(TOLERANCES[precision], **limits, asked=tuple(limits))
    chosen = verdict_rules.choose_metrics(cases, expected, endings, task, limits, processor_folder=processor)
    return verdict_rules.VerdictRules(chosen, tolerance).check(cases, expected, [{0: outputs} for outputs in actual])


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def rounded(array, size=1e-3):
    """With about the error that fp16 leaves after a few layers."""
    return array + size * np.abs(array).mean() * normal(*array.shape, seed=9)


def softmax(logits, axis=-1):
    return np.exp(logits) / np.exp(logits).sum(axis, keepdims=True)


def yolo(objectness=True):
    """Rows with two objects, one of which two anchors see."""
    rows = np.random.default_rng(0).random((1, 500, 9), np.float32) * np.float32([600] * 4 + [0.02] + [0.9] * 4)
    rows[0, :3] = [
        [100, 100, 50, 50, 0.9, 0.9, 0, 0, 0],
        [102, 100, 50, 50, 0.8, 0.9, 0, 0, 0],
        [400, 300, 80, 40, 0.8, 0, 0.9, 0, 0],
    ]
    return rows if objectness else np.concatenate([rows[..., :4], rows[..., 4:5] * rows[..., 5:]], axis=-1)
