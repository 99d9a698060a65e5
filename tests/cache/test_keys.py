"""A warm store gives what an empty one gives."""

import dataclasses
import random
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from pipeline.build.engine_cache import EngineSpec
from pipeline.cache import keys
from pipeline.config.builder import BuilderSettings
from pipeline.core.record.gpu import Gpu
from pipeline.trt.cuda.devices import Driver
from pipeline.trt.environment import Backend, Host
from tests import support

MODEL = """
g (float[n, 4, h, h2] x, float gain) => (float[n, 4, 16, 16] y, float[n, 4, 16, 16] z) {
    s = Mul(x, gain)
    c = Conv<pads=[1, 1, 1, 1]>(s, w)
    z = ConvTranspose<strides=[2, 2], auto_pad="SAME_UPPER", output_shape=[16, 16]>(c, k)
    y = Tanh(z)
}"""
CHOICES = {
    "precision": ["fp16", "tf32", "fp32", "bf16"],
    "shapes": ["x:1x4x8x8", "x:1x4x9x9", "x:2x4x8x8"],
    "model.outputs": ["[]", "[z]", "[c]"],
    "model.constants": ["{gain:1}", "{gain:30000}", "{gain:2}"],
    "casting.keep_ops": ["[]", "[Conv]"],
    "casting.io": ["null", "fp16"],
    "casting.headroom": [4, 60000],
    "tuning.rewrites": ["[]", "[pad_channels]"],
    "verify.seed": [0, 1],
    "verify.data": ["null", "data.npy"],
    "verify.max_error": ["null", 1e-9],
    "weights": [0, 1],
    "data": [1, 20000],
}


def write_files(state):
    model = support.proto(MODEL, seed=state["weights"], w=(4, 4, 3, 3), k=(4, 4, 4, 4))
    Path("weights.bin").unlink(missing_ok=True)
    onnx.save(model, "m.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    side = int(state["shapes"][-1])
    np.save("data.npy", state["data"] * np.random.default_rng(0).random((2, 4, side, side), np.float32))


def result(run):
    build, check = run["build"], run["verify"]["graph"]
    graph = build.get("onnx") and Path(build["onnx"]).read_bytes()
    verdict = {key: value for key, value in check.items() if key != "reused"}
    return run.code, graph, build.get("recipe"), build.get("kept_fp32"), verdict, run.notes


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_after_any_changes_a_warm_store_gives_what_an_empty_one_gives(cli, seed):
    rng, state = random.Random(seed), {key: values[0] for key, values in CHOICES.items()}
    codes = set()
    for key in rng.sample(list(CHOICES), len(CHOICES)):  # each changes once, alone, so a key that omits it shows
        state[key] = rng.choice(CHOICES[key][1:])
        write_files(state)
        overrides = [f"{name}={value}" for name, value in state.items() if name not in ("weights", "data")]
        common = ["model.onnx=m.onnx", "stages=[verify]", "verify.repair_budget_s=0", *overrides]
        warm = cli(*common, "engines_dir=warm")
        assert result(warm) == result(cli(*common, "engines_dir=cold")), state
        shutil.rmtree("cold")
        codes.add(warm.code)
    assert codes <= {0, 4}


def test_a_key_follows_every_field_and_refuses_a_path():
    @dataclasses.dataclass(frozen=True)
    class Spec:
        size: object
        place: object = dataclasses.field(default=None, compare=False)

    assert keys.key_of(Spec(Spec(1))) != keys.key_of(Spec(Spec(2)))
    assert keys.key_of(Spec(1, Path("a"))) == keys.key_of(Spec(1, Path("b")))
    with pytest.raises(TypeError):
        keys.key_of(Spec(Path("a")))


def test_each_builder_option_changes_the_recipe_or_is_known_not_to():
    Path("plugin.so").write_bytes(b"")
    changed = {
        "optimization_level": 1,
        "aux_streams": 0,
        "sparsity": True,
        "hardware_compatibility": "ampere_plus",
        "version_compatible": True,
        "compute_capabilities": ("8.6",),
        "platform": "other",
        "plugins": (Path("plugin.so"),),
    }
    elsewhere = {"opt_profile", "device", "timeout_s", "verbose"}  # the first is in the profiles
    assert {item.name for item in dataclasses.fields(BuilderSettings)} == changed.keys() | elsewhere
    host = Host(Backend("tensorrt", "10.16", 13), Driver(), Gpu(0, "G", "", "8.6", 1, 1, 1, 1, 1), None)
    graph = type("Graph", (), {"digest": "0"})
    options = [BuilderSettings(), *(BuilderSettings(**{name: value}) for name, value in changed.items())]
    assert len({EngineSpec(graph, item, (), None, "fp16", False).recipe(host) for item in options}) == len(options)
