"""Treats all the tensors of a model that have one awkward number of channels as a site, whose forms pad them."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from pipeline.graph.edit import is_float, subgraphs
from pipeline.graph.forms.composition import part_name, read_part
from pipeline.graph.forms.layers import Convolution
from pipeline.graph.forms.matches import SiteMatch
from pipeline.graph.forms.reader import LayerReader
from pipeline.graph.forms.sizes import rounded_up, timed

CHANNELS = "channels"
_MULTIPLES = (16, 8, 32, 64)  # tensor cores load 8 channels in one piece, and the fastest kernels want 32 or 64
_SAMPLED_CONVOLUTIONS = 6


@dataclass(frozen=True)
class RegionMatch(SiteMatch):
    """Holds the convolutions that read or write this many channels. Regions are padded together, and last."""

    channels: int
    layers: Mapping[ir.Node, Convolution]
    sampled: Sequence[ir.Node]

    @property
    def name(self) -> str:
        return f"{CHANNELS}@{self.channels}"

    @property
    def sample(self) -> Sequence[ir.Node]:
        return self.sampled

    @property
    def repeats(self) -> float:
        work = {node: layer.estimate_us() for node, layer in self.layers.items()}
        return sum(work.values()) / sum(work.get(node, 0) for node in self.sampled)

    def describe(self) -> str:
        return f"{self.channels} channels in {[self.layers.get(node, node.op_type) for node in self.sampled]}"

    def forms(self, transformations: object) -> list[str]:
        by_width: dict[int, int] = {}
        for multiple in _MULTIPLES:
            by_width.setdefault(rounded_up(self.channels, multiple), multiple)
        widths = [width for width in by_width if self.channels < width <= max(4 * self.channels, 8)]
        return [part_name("pad", (by_width[width],)) for width in widths]

    def width_in(self, form: str) -> int | None:
        """Returns the number of channels in a form, or None if it is not one of this site's."""
        name, numbers = read_part(form)
        fits = name == "pad" and len(numbers) == 1 and numbers[0] <= 256
        return rounded_up(self.channels, numbers[0]) if fits else None


def find_regions(reader: LayerReader) -> Iterator[RegionMatch]:
    """Yields a site for each number of channels that one convolution writes and another reads."""
    convs = {node: conv for node in reader.model.graph if (conv := reader.convolution(node))}
    written = {conv.outputs for conv in convs.values() if conv.groups == 1}
    regions: dict[int, dict[ir.Node, Convolution]] = defaultdict(dict)
    for node, conv in convs.items():
        # A stem is left out, so that it may take a form of its own as well.
        if conv.groups == conv.channels == conv.outputs or (conv.groups == 1 and conv.channels in written):
            for channels in {conv.channels, conv.outputs} & written:
                regions[channels][node] = conv
    for channels, layers in sorted(regions.items()):
        if channels % 64 and any(conv.channels == channels for conv in layers.values()):
            yield RegionMatch(CHANNELS, list(layers), channels, layers, _sample(reader, channels, layers))


def _sample(reader: LayerReader, channels: int, layers: Mapping[ir.Node, Convolution]) -> list[ir.Node]:
    """Returns a few connected layers, around the kind of convolution that does most of the region's work."""
    work = Counter[Convolution]()
    for conv in layers.values():
        work[conv] += timed(conv.multiply_adds) * (2 if conv.channels == conv.outputs else 1)
    start = next(node for node, conv in layers.items() if conv == work.most_common(1)[0][0])
    sampled, pending = [start], deque([start])
    while pending and sum(node in layers for node in sampled) < _SAMPLED_CONVOLUTIONS:
        node = pending.popleft()
        for value in filter(None, (*node.inputs, *node.outputs)):
            shape = reader.analysis.shape(value) or ()
            if len(shape) > 2 and shape[1] == channels and not reader.is_constant(value):
                for other in filter(None, (value.producer(), *value.consumers())):
                    if other not in sampled and _works_on_floats(reader, other):
                        sampled.append(other)
                        pending.append(other)
    return sampled


def _works_on_floats(reader: LayerReader, node: ir.Node) -> bool:
    is_plain = node.graph is reader.model.graph and not subgraphs(node) and is_float(node.outputs[0])
    return is_plain and all(map(reader.analysis.at_corners, node.outputs))
