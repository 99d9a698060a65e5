"""Gives the sites of a model their forms, and holds each result to the same outputs."""

from functools import cached_property

import numpy as np
import onnx_ir as ir
import onnxruntime

from pipeline.graph.analysis.shape_analysis import ShapeAnalysis
from pipeline.graph.forms.catalog import FormCatalog, apply_forms, find_matches
from pipeline.graph.forms.composition import part_name
from pipeline.graph.forms.matches import LayerMatch
from pipeline.graph.forms.reader import LayerReader
from pipeline.graph.forms.transformations import TRANSFORMATIONS
from tests.support import assert_valid, graph


def evaluate(model, all_feeds):
    """Returns the outputs for each set of inputs, with no optimization that could hide a wrong graph or add a fault."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    return [dict(zip(names, session.run(None, feeds), strict=True)) for feeds in all_feeds]


class Example:
    """Holds a model whose input `x` takes these shapes, and what it gives for each."""

    def __init__(self, body, *shapes, outputs=("y",), opset=17, **weights):
        sizes = ",".join(str(n[0]) if len(set(n)) == 1 else f"d{i}" for i, n in enumerate(zip(*shapes, strict=True)))
        declared = ", ".join(f"float[] {name}" for name in outputs)
        self.text = f"g (float[{sizes}] x) => ({declared}) {{ {body} }}"
        self.model, self.points = graph(self.text, opset=opset, **weights), [{"x": shape} for shape in shapes]
        self.feeds = [{"x": np.random.default_rng(1).standard_normal(shape, np.float32)} for shape in shapes]
        self.expected = evaluate(self.model, self.feeds)

    @cached_property
    def catalog(self):
        return FormCatalog(self.model, self.points, frozenset(), self.points[0])

    @cached_property
    def sites(self):
        return {site.name: site for site in self.catalog.sites}

    @cached_property
    def matches(self):
        reader = LayerReader(self.model, ShapeAnalysis.of_main_graph(self.model, self.points, frozenset()))
        return {match.name: match for match in find_matches(reader)}

    def forms(self, site):
        return self.catalog.forms(self.sites[site])

    def check(self, *entries):
        """Returns the model with these forms, after comparing its outputs at every shape."""
        result = apply_forms(self.model.clone(), entries, self.points)
        for point, expected, actual in zip(self.points, self.expected, evaluate(result, self.feeds), strict=True):
            assert list(actual) == list(expected)
            for name, array in expected.items():
                message = f"{entries} of {self.text} at {point}"
                assert actual[name].shape == array.shape, message
                np.testing.assert_allclose(actual[name], array, atol=3e-5, rtol=1e-4, err_msg=message)
        return result

    def check_some(self, site, rng, count, tried):
        """Checks a few random compositions, in any order, and counts their transformations in `tried`."""
        for _ in range(count):
            match = self.matches[site]
            form = random_form(match.layer, rng, tried) if isinstance(match, LayerMatch) else self.forms(site)[0]
            if form:
                self.check(f"{site}:{form}")

    def check_tiny_models(self, site, form):
        """Returns the plain tiny model of a site, after comparing it with the one in this form."""
        plain, other = (self.catalog.tiny_model(self.sites[site], name) for name in (None, form))
        rng = np.random.default_rng(0)
        feeds = {value.name: rng.standard_normal(value.shape.numpy(), np.float32) for value in plain.graph.inputs}
        assert_valid(other)
        (expected,), (actual,) = evaluate(plain, [feeds]), evaluate(other, [feeds])
        assert list(actual) == list(expected)
        for name, array in expected.items():
            np.testing.assert_allclose(actual[name], array, atol=1e-4, rtol=1e-4)
        return plain


def operators(model):
    return [node.op_type for node in model.graph]


def random_form(layer, rng, tried):
    """Returns up to three transformations that fit, each the one that was tried least."""
    parts = []
    while layer is not None and len(parts) < 3 and (not parts or rng.random() < 0.7):
        fitting = [t for t in TRANSFORMATIONS if isinstance(layer, t.layer_type)]
        for transformation in sorted(fitting, key=lambda t: tried[t.name, t.layer_type] + rng.random()):
            count = len(layer.shape) - 2 if transformation.number_count is None else transformation.number_count
            numbers = tuple(rng.choice([1, 1, 2, 2, 3, 4], count).tolist())
            step = transformation.step(layer, *numbers)
            if step and step.calls <= 4 and (step.inner or getattr(layer, "taps", 0) <= 27):
                break
        else:
            break
        tried[transformation.name, transformation.layer_type] += 1
        parts.append(part_name(transformation.name, numbers))
        layer = step.inner
    return "+".join(parts)
