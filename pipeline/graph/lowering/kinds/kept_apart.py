"""Puts an activation that changes no value before a convolution, so that TensorRT cannot merge it with the last."""

from __future__ import annotations

from pipeline.graph.lowering.rule import Kind
from pipeline.graph.lowering.site import Results, Site


def _behind_activation(site: Site) -> Results:
    return site.again([site.op.LeakyRelu(site.input(0), alpha=1.0), *site.node.inputs[1:]])


KIND = Kind("kept_apart", "the same convolution behind a LeakyRelu of slope 1", {"Conv": _behind_activation})
