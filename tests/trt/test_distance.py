import pytest

from pipeline.trt.roofline import distance
from pipeline.trt.roofline.engine_layers import PROFILER_MS, EngineLayer


def conv(name, ms, limit_ms, flops):
    return EngineLayer(name, ms + PROFILER_MS, nodes=[name], ops=["Conv"], flops=flops, limit_ms=limit_ms)


def test_layers_that_are_alike_are_summed_and_ranked_by_their_time_above_the_limit():
    narrow = [conv(f"narrow{number}", 0.1, 0.02, flops=1) for number in range(4)]
    layers = [conv("large", 1.0, 0.9, flops=2), *narrow, conv("cached", 0.1, 0.3, flops=3)]
    measured = distance.from_limit(layers, compute_ms=1.5)
    assert measured.limit_ms == pytest.approx(0.9 + 0.08 + 0.1)
    assert [(layer.name, layer.count) for layer in measured.layers] == [("narrow0", 4), ("large", 1)]
    assert (measured.layers[0].ms, measured.layers[0].limit_ms) == pytest.approx((0.4, 0.08))


def test_the_profilers_overhead_does_not_make_small_layers_look_slow():
    layers = [conv("stem", 0.1, 0.01, flops=2), *(conv(f"small{number}", 0.003, 0, flops=1) for number in range(100))]
    assert distance.shares_ms(layers, compute_ms=0.4)[:2] == pytest.approx([0.1, 0.003])


def test_there_is_no_distance_without_a_limit():
    assert distance.from_limit([conv("unknown", 1.0, 0, flops=0)], compute_ms=1.0) is None
