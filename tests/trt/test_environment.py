import pytest

from pipeline.core.record.gpu import Gpu
from pipeline.trt import environment
from pipeline.trt.cuda.devices import Driver
from pipeline.trt.environment import Backend


def host(cuda, capability):
    gpu = Gpu(0, "GPU", "", capability, 0, 8, 0, 0, 0)
    return Driver((gpu,), cuda), gpu


@pytest.mark.parametrize(
    ("cuda", "capability", "ending"),
    [
        ("13.0", "9.0", "pip install tensorrt"),
        ("12.4", "9.0", "pip install tensorrt-cu12 'cuda-bindings<13'"),
        ("12.6", "8.7", "--system-site-packages"),
    ],
)
def test_the_classic_tensorrt_that_is_advised_fits_the_driver(cuda, capability, ending):
    problem = environment.cannot_use(Backend("tensorrt_rtx", "1.7", 12), *host(cuda, capability), lambda *_: "no")
    assert problem.fix.endswith(ending)


def test_a_tensorrt_for_a_newer_cuda_is_replaced_whole_or_needs_a_driver():
    def fix(cuda):
        problem = environment.cannot_use(Backend("tensorrt", "11.0", 13), *host(cuda, "8.0"), None)
        return problem and problem.fix

    assert "tensorrt-cu13-libs tensorrt-cu13-bindings, then pip install tensorrt-cu12" in fix("12.4")
    assert (fix("11.8"), fix("13.1")) == ("update the driver", None)
