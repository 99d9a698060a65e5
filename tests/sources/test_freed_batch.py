"""`model.free_batch` is refused where samples mix, whatever the precision and the data."""

from pathlib import Path

import numpy as np
import pytest

from tests import support

MIXING = {
    "a_mean_over_everything": "m = ReduceMean(x)  d = Sub(x, m)",
    "a_largest_value": "m = ReduceMax(x)  d = Div(x, m)",
    "a_faint_leak": "m = ReduceMean<axes=[0]>(x)  e = Mul(m, faint)  d = Add(x, e)",
}


def saved(body):
    text = f"g (float[1, 3, 32, 32] x) => (float[1, 8, 30, 30] y) {{ {body}  y = Conv(d, w) }}"
    return f"model.onnx={support.save(Path('m.onnx'), text, w=(8, 3, 3, 3), faint=np.float32(0.002))}"


@pytest.mark.parametrize("name", MIXING)
@pytest.mark.parametrize("overrides", [("precision=int8", "calibration.data=one.npy"), ("verify.data=one.npy",)])
def test_samples_that_mix_are_found_with_one_sample_of_data(cli, name, overrides):
    np.save("one.npy", np.random.default_rng(0).random((1, 3, 32, 32), np.float32))
    run = cli(saved(MIXING[name]), "model.free_batch=true", "batch=4", *overrides)
    run.refused("samples mix in output 'y'", "model.free_batch", code=4)


@pytest.mark.parametrize(
    ("body", "batch"), [("m = ReduceMean<axes=[1, 2, 3]>(x)  d = Sub(x, m)", 4), (MIXING["a_largest_value"], 1)]
)
def test_samples_that_cannot_meet_pass(cli, body, batch):
    assert cli(saved(body), "model.free_batch=true", f"batch={batch}").ok()["verify"]["graph"]["status"] == "passed"
