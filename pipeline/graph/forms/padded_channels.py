"""Describes a tensor whose channels lie, in any order, among those of a wider one."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from pipeline.graph.forms.writer import FormWriter

Slots = tuple[int, ...]


@dataclass(frozen=True)
class PaddedChannels:
    """Says where a tensor's channels lie in `wide`, whose other channels hold finite values that mean nothing."""

    wide: ir.Value
    slots: Slots  # where each channel lies
    width: int
    rank: int

    @property
    def in_order(self) -> bool:
        """Returns whether the channels lie side by side, in their own order."""
        return self.slots == tuple(range(self.slots[0], self.slots[0] + len(self.slots)))

    @property
    def free(self) -> Slots:
        """Returns the slots that hold none of the channels."""
        return tuple(sorted(set(range(self.width)) - set(self.slots)))

    def select(self, channels: slice | np.ndarray) -> PaddedChannels:
        """Returns the same for some of the channels, without moving any data."""
        return replace(self, slots=tuple(np.array(self.slots)[channels].tolist()))

    def narrow(self, writer: FormWriter) -> ir.Value:
        """Returns the tensor itself, by adding a Slice or a Gather where one is needed."""
        if not self.in_order:
            return writer.add("Gather", self.wide, writer.integers(self.slots, "channels"), axis=1)
        if len(self.slots) == self.width:
            return self.wide
        return writer.slice(self.wide, {1: (self.slots[0], self.slots[-1] + 1)})


def scatter_channels(array: np.ndarray, axis: int, slots: Slots, width: int, fill: float = 0) -> np.ndarray:
    """Returns a wider array, with this one's entries along the axis moved to these slots."""
    moved = np.moveaxis(array, axis, 0)
    result = np.full((width, *moved.shape[1:]), fill, array.dtype)
    result[list(slots)] = moved
    return np.moveaxis(result, 0, axis)
