"""The exported script, where this package cannot be imported."""

from pathlib import Path

import numpy as np
import pytest

from tests import support

ALONE = """
import runpy, sys
for name in [name for name in sys.modules if name.partition(".")[0] == "pipeline"] + ["pipeline"]:
    sys.modules[name] = None
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
RNG = np.random.default_rng(0)
X = RNG.random((3, 3, 8, 8), np.float32)
RESHAPE = "g (float[12] x, int64[2] size) => (float[a, b] y) { y = Reshape(x, size) }"
MASKED = "g (float[n] x, bool[n] keep, float gain) => (float[n] y) { z = Mul(x, gain) y = Where(keep, z, x) }"
KINDS = {
    "second profile": (support.CONV, ["precision=fp16", "model.profiles=[{x:1x3x8x8},{x:3x3x8x8}]"], {"x": X}),
    "shape tensor": (
        RESHAPE,
        ["model.profiles=[{size:{min:[3,4],opt:[3,4],max:[3,4]}}]"],
        {"x": X.ravel()[:12], "size": np.array([3, 4])},
    ),
    "scalar and mask": (
        MASKED,
        ["shapes=[x:3,keep:3]"],
        {"x": X.ravel()[:3], "keep": np.array([True, False, True]), "gain": np.array(2, np.float32)},
    ),
}


@pytest.mark.slow
@pytest.mark.windows
@pytest.mark.parametrize("kind", KINDS)
def test_the_script_needs_only_its_folder(cli, gpu_host, kind):
    text, overrides, feeds = KINDS[kind]
    support.save(Path("net.onnx"), text, **({"w": (8, 3, 3, 3)} if text == support.CONV else {}))
    cli("model.onnx=net.onnx", "export.to=ship it", "stages=[build,verify]", *overrides, env=gpu_host).ok()
    manifest = support.read_json("ship it/export.json")
    assert manifest["verified"]["status"] == "passed"
    assert len(list(Path("ship it/cache").rglob("*.cache"))) == (manifest["runs_on"]["backend"] == "tensorrt_rtx")
    Path("engines").rename("gone")
    np.savez("in.npz", **feeds)
    assert support.python("-c", ALONE, "ship it/infer.py", env=gpu_host).ok().out.startswith("y float32")
    support.python("-c", ALONE, "ship it/infer.py", "in.npz", "out.npz", env=gpu_host).ok()
    expected = support.evaluate(support.ir.load("net.onnx"), **feeds)["y"]
    np.testing.assert_allclose(np.load("out.npz")["y"], expected, atol=0.01)
    np.savez("in.npz", **feeds | {"x": np.ones((9, 9))})
    assert "does not take" in support.python("-c", ALONE, "ship it/infer.py", "in.npz", env=gpu_host).err


def test_a_host_without_a_driver_is_told_what_it_needs(monkeypatch):
    from pipeline.deploy import infer

    def fail_to_load(flags):
        raise RuntimeError("Failed to dlopen libcuda.so.1")

    monkeypatch.setattr(infer.driver, "cuInit", fail_to_load)
    with pytest.raises(RuntimeError, match=r"driver could not be loaded\. Run this on a host with an NVIDIA GPU"):
        infer.start_cuda()
