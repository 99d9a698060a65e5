"""Why an engine was not found, and what its verdicts amount to."""

from pathlib import Path

import pytest

from pipeline.cache import keys, plans
from pipeline.cache.entries import Store

STORE = Store(Path("engines"))
ABOUT = {"model": "net", "source": "a", "structure": [2, 9], "precision": "fp16"}
RECIPE = {"backend": "tensorrt_rtx", "tensorrt": "1.7", "graph": "g", "profiles": "x:1", "tf32": True}


def stored(**about):
    data = {"recipe": RECIPE, "about": ABOUT | about, "graph_key": "g", "build_s": 1, "warnings": []}
    return STORE.get_or_create("plans", keys.engine_key("family00", about), lambda folder: data)[0]


def miss(**changes):
    return plans.explain_miss(STORE, "family00", ABOUT | RECIPE | changes)


def test_a_miss_is_explained_only_by_the_same_model():
    stored(model="model", structure=[1, 0])
    assert miss(model="model", source="b", structure=[5, 7]) == "no engine of this model is stored"
    assert miss(model="other", source="b", structure=[1, 0]) == "no engine of this model is stored"
    stored(precision="fp32")
    for number in range(40):  # newer, of the same architecture, and fewer changes away
        stored(model=f"rival{number}", source=f"s{number}", structure=[2, 9 + number])
    assert miss(workspace=1 << 30) == "precision fp32 -> fp16, workspace default -> 1 GiB"


def test_a_miss_stays_short():
    stored()
    assert miss(profiles="input:1x3x8x8," * 99) == "profiles changed"
    assert len(miss(**{f"option{number}": "x" * 90 for number in range(20)})) < 500


@pytest.mark.parametrize(
    ("history", "limit", "standing"),
    [
        ([("passed", 0.1), ("failed", 1e-9)], 0.1, "passed"),
        ([("passed", 0.1), ("failed", 1e-9)], None, "passed"),
        ([("passed", 0.1), ("failed", 0.1)], 0.1, "failed"),
        ([("passed", 0.1), ("failed", 0.5)], 0.1, "failed"),
        ([("failed", 0.1), ("passed", 0.5)], 0.1, "failed"),
        ([("passed", 0.5)], 0.1, "unverified"),
    ],
)
def test_a_verdict_counts_only_for_the_limits_that_it_bears_on(history, limit, standing):
    plan = stored()
    for status, max_error in history:
        plans.add_verdict(plan, {"graph": "passed", "engine": status, "tolerance": {"max_error": max_error}})
    assert plans.verification_status(plan, limit and {"max_error": limit}) == standing
