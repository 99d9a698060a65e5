"""Ranks nodes by the error that quantization adds in each one alone.

One inference measures them all: each node gets a quantized twin, whose result is compared and then dropped.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from pipeline.graph import cpu
from pipeline.graph.edit import Editor, prune
from pipeline.graph.precision.quantize import quantize
from pipeline.graph.precision.simulate import simulation


def ranked(
    model: ir.Model, names: Sequence[str], precision: str, ranges: Mapping[str, float], feeds: Mapping[str, np.ndarray]
) -> list[str]:
    """The named nodes of an fp32 model, noisiest first. The model is used up."""
    editor, twins, probes = Editor(model), [], {}
    for node in [node for node in model.graph if node.name in names]:
        exact = node.outputs[0]
        rounded = editor.repeat(node, node.inputs, exact)
        error = editor.add("Sub", [rounded, exact], rounded)
        twins.append(rounded.producer())
        probes[str(node.name)] = [editor.add("ReduceSumSquare", [value], value, keepdims=0) for value in (error, exact)]
    quantize(model, [twin for twin in twins if twin], precision, ranges)
    model.graph.outputs.clear()
    model.graph.outputs.extend(value for pair in probes.values() for value in pair)
    prune(model)
    with cpu.open_model(simulation(model)) as run:
        sums = run(feeds)
    power = {name: [float(sums[str(value.name)]) for value in pair] for name, pair in probes.items()}
    return sorted(power, key=lambda name: -power[name][0] / (power[name][1] or 1))
