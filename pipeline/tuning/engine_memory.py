"""Measures the GPU memory that deploying one engine takes."""

from __future__ import annotations

from pipeline.cache.plans import PlanFile
from pipeline.core.process import ChildProcess
from pipeline.core.record.memory import GpuMemory, added
from pipeline.runtime import remote


def plans_of(plan: PlanFile) -> tuple[PlanFile, ...]:
    """Returns the plan, and a detector's second one, which is deployed beside it."""
    return (plan, plan.uncrowded) if plan.uncrowded else (plan,)


def measure(plan: PlanFile, streams: int, child: ChildProcess) -> GpuMemory:
    """Returns the memory of an engine that is loaded in that process, when it runs on this many streams."""

    def of_one(loaded: PlanFile) -> GpuMemory:
        scratch, buffers, context = child.call(remote.stream_memory, loaded.path)
        return GpuMemory(loaded.path.stat().st_size, scratch * streams, buffers * streams, contexts=context * streams)

    return added(map(of_one, plans_of(plan)))
