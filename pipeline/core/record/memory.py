"""Defines the GPU memory that deploying a model takes."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec import Struct


class GpuMemory(Struct, frozen=True):
    """Holds the bytes that a model takes on the GPU at its largest shapes, with all of its engines and streams.

    The CUDA context and TensorRT's own code are left out, since all the models of a process share them.
    """

    weights: int  # the size of the plans
    scratch: int
    buffers: int  # inputs, outputs and a generative model's cache
    measured: bool = True  # or else the figures are only the part that can be known without running the engine
    contexts: int = 0  # what TensorRT keeps for its execution contexts

    @property
    def total(self) -> int:
        """Returns all the bytes."""
        return self.weights + self.scratch + self.buffers + self.contexts


def added(memories: Iterable[GpuMemory]) -> GpuMemory:
    """Returns the memory of engines that are loaded together and share nothing."""
    memories = list(memories)
    return GpuMemory(
        weights=sum(memory.weights for memory in memories),
        scratch=sum(memory.scratch for memory in memories),
        buffers=sum(memory.buffers for memory in memories),
        measured=all(memory.measured for memory in memories),
        contexts=sum(memory.contexts for memory in memories),
    )
