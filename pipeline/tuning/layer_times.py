"""Tells where an engine's time goes, by the nodes of its graph."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from pipeline.build.prepared_graph import GraphCosts
from pipeline.core.record.kernels import KernelProfile
from pipeline.runtime.inspector import LayerProfile
from pipeline.trt.environment import Host
from pipeline.trt.roofline import distance
from pipeline.trt.roofline.engine_layers import LAUNCH_MS, EngineLayer, GraphNode, join_layers
from pipeline.trt.trtexec import exports
from pipeline.trt.trtexec.observed import LoggedDevice, TrtexecResults

_MOST_UNPLACED = 0.1  # of the kernels' time
_GOOD_KERNEL = 0.7  # of the GPU's peak rates


def join(
    profile: LayerProfile, kernels: KernelProfile | None, costs: GraphCosts | None, host: Host
) -> list[EngineLayer]:
    """Returns an engine's layers, each with its time and its limit on this host's GPU.

    Kernels' times are the more exact, but serve only if nearly all of them are known to belong to a layer.
    """
    traced = kernels.kernels if kernels else ()
    unplaced_ms = sum(kernel.share_ms for kernel in traced if kernel.layer is None)
    is_placed = unplaced_ms < _MOST_UNPLACED * sum(kernel.share_ms for kernel in traced)
    observed = TrtexecResults(gpu=msgspec.convert(host.gpu, LoggedDevice, from_attributes=True))
    exports.add({"Layers": []} | profile.information, Path("layers.json"), observed)
    exports.add(profile.profile(), Path("profile.json"), observed)
    nodes = msgspec.convert(costs.nodes if costs else [], list[GraphNode], from_attributes=True)
    return join_layers(observed, nodes, kernels if is_placed else None)


def with_origins(names: Collection[str]) -> frozenset[str]:
    """Adds the nodes that these may have been made from. A node that replaces another is named `other/something`."""
    return frozenset(prefix for name in names for prefix in itertools.accumulate(name.split("/"), "{}/{}".format))


@dataclass(frozen=True)
class LayerTime:
    """Holds a layer's part of the engine's time."""

    nodes: frozenset[str]  # empty if TensorRT names none, as for a change of layout that it added
    ms: float
    limit_ms: float = 0.0

    @property
    def excess_ms(self) -> float:
        """Returns the time above what a good kernel would need for the layer, or else for its launch."""
        return max(0.0, self.ms - max(self.limit_ms / _GOOD_KERNEL, LAUNCH_MS))


@dataclass(frozen=True)
class EngineProfile:
    """Holds where an engine's time goes."""

    source: str  # "cupti" or "tensorrt"
    layers: Sequence[LayerTime]  # in running order
    compute_ms: float
    streams: int  # 0 if unknown

    @staticmethod
    def of(layers: Sequence[EngineLayer], compute_ms: float, streams: int) -> EngineProfile:
        """Divides the compute time among the layers."""
        shares = distance.shares_ms(layers, compute_ms)
        times = [
            LayerTime(frozenset(layer.nodes), ms, layer.limit_ms) for layer, ms in zip(layers, shares, strict=True)
        ]
        source = "cupti" if any(layer.kernels for layer in layers) else "tensorrt"
        return EngineProfile(
            source, times if any(shares) else [LayerTime(frozenset(), compute_ms)], compute_ms, streams
        )

    def layers_of(self, nodes: Collection[str]) -> list[LayerTime]:
        """Returns the layers that compute these nodes, with the unnamed ones that run next to them."""
        indices = {index for node in nodes for index in self._indices.get(node, ())}
        beside = {index + step for index in indices for step in (-1, 1)} & self._unnamed
        return [self.layers[index] for index in sorted(indices | beside)]

    def time_changed_by(self, nodes: frozenset[str], constants: frozenset[str]) -> float:
        """Sums the time of the layers that hold a node which a rewrite changes, or only constants which it folds."""
        # A node that no layer names may be in any layer that names none.
        lost = bool(nodes.difference(*(layer.nodes for layer in self.layers)))
        return sum(
            layer.ms
            for layer in self.layers
            if (layer.nodes & nodes or layer.nodes <= constants if layer.nodes else lost)
        )

    @functools.cached_property
    def _indices(self) -> dict[str, list[int]]:
        indices: dict[str, list[int]] = {}
        for index, layer in enumerate(self.layers):
            for node in with_origins(layer.nodes):
                indices.setdefault(node, []).append(index)
        return indices

    @functools.cached_property
    def _unnamed(self) -> set[int]:
        return {index for index, layer in enumerate(self.layers) if not layer.nodes}
