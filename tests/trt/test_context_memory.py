"""The memory of an execution context is read from a GPU that other processes use too."""

from types import SimpleNamespace

import pytest

from pipeline.core.units import MIB
from pipeline.trt import context_memory


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ([70, 72], 72),
        ([0, 0], 0),
        ([570, 70, 70], 70),
        ([-400, -400, 70, 70], 70),
        ([70, 300, 70, -90, 70, 500, 70], 70),
    ],
)
def test_what_another_process_takes_or_frees_meanwhile_is_not_counted(changes, expected):
    free, left = [8000 * MIB], iter(changes)

    def create_context(specialize):
        free[0] -= next(left) * MIB

    session = SimpleNamespace(cuda=SimpleNamespace(free_bytes=lambda: free[0]), create_context=create_context)
    assert context_memory.measure(session, 0, 0) == expected * MIB
