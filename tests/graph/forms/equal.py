"""Gives the sites of a model their forms, and holds each result to the same outputs."""

import numpy as np

from pipeline.graph.forms.catalog import FormCatalog, apply_forms
from pipeline.graph.forms.composition import read_part
from tests.support import assert_valid, evaluate, graph


class Example:
    """Holds a model whose input `x` takes these shapes, and what it gives for each."""

    def __init__(self, body, *shapes, outputs=("y",), opset=17, **weights):
        sizes = ",".join(str(n[0]) if len(set(n)) == 1 else f"d{i}" for i, n in enumerate(zip(*shapes, strict=True)))
        declared = ", ".join(f"float[] {name}" for name in outputs)
        self.text = f"g (float[{sizes}] x) => ({declared}) {{ {body} }}"
        self.model, self.points = graph(self.text, opset=opset, **weights), [{"x": shape} for shape in shapes]
        self.inputs = [np.random.default_rng(1).standard_normal(shape).astype(np.float32) for shape in shapes]
        self.expected = [evaluate(self.model, x=x) for x in self.inputs]
        self.catalog = FormCatalog(self.model, self.points, frozenset(), self.points[0])
        self.sites = {site.name: site for site in self.catalog.sites}

    def forms(self, site):
        return self.catalog.forms(self.sites[site])

    def check(self, *entries):
        """Returns the model with these forms, after comparing its outputs at every shape."""
        result = apply_forms(self.model.clone(), entries, self.points)
        for x, expected in zip(self.inputs, self.expected, strict=True):
            actual = evaluate(result, x=x)
            assert list(actual) == list(expected)
            for name, array in expected.items():
                message = f"{entries} of {self.text} at {x.shape}"
                assert actual[name].shape == array.shape, message
                np.testing.assert_allclose(actual[name], array, atol=3e-5, rtol=1e-4, err_msg=message)
        return result

    def check_some(self, site, rng, count, tried):
        """Checks a few of a site's forms, and first those with a transformation that `tried` has least often."""
        forms = {form: [read_part(part)[0] for part in form.split("+")] for form in rng.permutation(self.forms(site))}
        for _ in range(min(count, len(forms))):
            form = min(forms, key=lambda form: min(tried[name] for name in forms[form]))
            self.check(f"{site}:{form}")
            tried.update(forms.pop(form))

    def check_tiny_models(self, site, form):
        """Returns the plain tiny model of a site, after comparing it with the one in this form."""
        plain, other = (self.catalog.tiny_model(self.sites[site], name) for name in (None, form))
        rng = np.random.default_rng(0)
        feeds = {value.name: rng.standard_normal(value.shape.numpy(), np.float32) for value in plain.graph.inputs}
        assert_valid(other)
        expected, actual = evaluate(plain, **feeds), evaluate(other, **feeds)
        assert list(actual) == list(expected)
        for name, array in expected.items():
            np.testing.assert_allclose(actual[name], array, atol=1e-4, rtol=1e-4)
        return plain


def operators(model):
    return [node.op_type for node in model.graph]
