"""The memory of an execution context is read from a GPU that other processes use too."""

from types import SimpleNamespace

import pytest

from pipeline.core.units import MIB
from pipeline.trt import context_memory
from pipeline.trt.session import LoadedEngine


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ([70, 72], 72),
        ([0] * 6, 0),
        ([0, 0, 0, 70, 140, 140], 140),
        ([570, 70, 70], 70),
        ([-400, -400, 70, 70], 70),
        ([70, 300, 70, -90, 70, 500, 70], 70),
    ],
)
def test_reused_memory_and_that_of_other_processes_are_not_counted(changes, expected, monkeypatch):
    monkeypatch.setattr(LoadedEngine, "contexts_created", 2)
    free, left = [8000 * MIB], iter(changes)

    def create_context(specialize):
        free[0] -= next(left) * MIB

    cuda = SimpleNamespace(free_bytes=lambda: free[0])
    session = SimpleNamespace(lib=object(), cuda=cuda, create_context=create_context)
    assert [context_memory.bytes_for_each(session, 0, 0) for _ in range(2)] == [expected * MIB] * 2
