"""Change one thing that reaches the engine, and the store and `status` both notice. Change anything else: neither does.

The settings come from the schema, so a new one is tried as soon as it exists.
"""

import copy
import operator
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from pipeline import runner
from pipeline.cli.compose import loader
from pipeline.config import options
from pipeline.config.effects import Effect, effect_of
from pipeline.config.resolved import Config
from pipeline.config.settings import Settings
from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.deploy.staleness import StalenessChecker
from tests import support

MODEL = """
g (float[n, 3, 8, 8] x, float gain) => (float[n, 7, 64] y, float[n, 448] f) <int64[3] rows = {0, 7, 64}> {
    s = Mul(x, gain)
    c = Conv<pads=[1, 1, 1, 1]>(s, w)
    r = Reshape(c, rows)
    y = Sigmoid(r)
    f = Flatten(c)
}"""
BASE = {
    "model.onnx": "m.onnx",
    "model.constants": {"gain": 1},
    "model.outputs": ["y"],
    "precision": "fp16",
    "stages": ["build"],
    "export.to": "dist",
}
# What must be set for a setting, or a group, to have any use. The longest name that fits decides.
NEEDS = {
    "calibration": {"precision": "int8", "calibration.data": "data"},
    "calibration.block_size": {"precision": "int4"},
    "calibration.int8_nodes": {"precision": "int4"},
    "builder.opt_profile": {"batch": [1, 2, 4]},
    "model.postprocess": {"model.postprocess.nms": True},
    "model.postprocess.nms": {},
    "model.postprocess.pooling": {},
    "model.postprocess.normalize": {"model.outputs": ["f"]},
    "model.postprocess.top_k": {"model.outputs": ["f"]},
    "model.postprocess.softmax": {"model.outputs": ["f"], "model.postprocess.top_k": 2},
    "model.preprocess.crop_fraction": {"model.preprocess.resize": "center_crop"},
    "model.preprocess.side_multiple": {"model.preprocess.resize": "short_side"},
    "model.preprocess.rounding": {"model.preprocess.resize": "short_side"},
    "model.preprocess.frame_channels": {"model.preprocess.frame": "16x16"},
    "model.width": {"model.onnx": None, "model.constants": None, "model.outputs": [], "model.generator": "dual_input"},
    "tuning": {"tune": True},
    "tuning.rewrites": {},
    "tuning.forms": {},
    "verify.max_drop": {"verify.metric": "score.py:score"},
    "verify.labels": {"verify.data": "data"},
}
NEEDS["model.generator"] = NEEDS["model.variant"] = NEEDS["model.width"]
# A new value for each setting that takes none of GUESSES, or that this model would refuse the first of.
VALUES = {
    "shapes": "x:2x3x8x8",
    "backend": "tensorrt_rtx",
    "engine": "plan",
    "baseline": "dist",
    "engines_dir": "./engines",
    "stages": ["build", "benchmark"],
    "export.to": "./dist",
    "model.precision": "bf16",
    "model.onnx": "other.onnx",
    "model.processor": "processor",
    "model.generator": "superres",
    "model.variant": "single",
    "model.profiles": [{"x": "2x3x8x8"}],
    "model.inputs": ["c"],
    "model.outputs": ["c"],
    "model.constants": {"gain": 2},
    "model.preprocess.frame": "16x16",
    "model.postprocess.kpt_shape": [1, 2],
    "builder.compute_capabilities": ["8.6"],
    "builder.device": 0,
    "builder.timeout_s": 600,
    "lowering.nodes": ["make_y"],
    "casting.keep_nodes": ["make_c"],
    "casting.keep_ops": ["Conv"],
    "casting.uint8_inputs": ["x"],
    "calibration.method": "minmax",
    "calibration.data": "other_data",
    "calibration.ranges": "ranges.json",
    "calibration.skip_nodes": ["make_c"],
    "calibration.int8_nodes": ["make_c"],
    "calibration.block_size": 32,
    "tuning.rewrites": ["pad_channels"],
    "tuning.forms": ["make_c:as_product"],
    "tuning.precisions": ["bf16"],
    "tuning.gpu": "H100",
    "verify.data": "data",
    "verify.labels": "labels.npy",
    "verify.metric": "score.py:score",
    "benchmark.shapes": "x:1x3x8x8",
}
GUESSES = (True, False, 2, 0.5, 99, 512)
# The store is not tried with these. A search reads them and proposes other settings, or they need classic TensorRT, a
# plan or a plugin. `tests/cache/test_keys.py` has the builder's.
NOT_TRIED_ON_THE_STORE = (
    "tune",
    "tuning.objective",
    "tuning.latency_cap_ms",
    "tuning.precisions",
    "tuning.budget_s",
    "tuning.gpu",
    "calibration.search_s",
    "calibration.search_trials",
    "backend",
    "engine",
    "builder.hardware_compatibility",
    "builder.platform",
    "builder.plugins",
)
# These need torch, so `tests/sources/test_checkpoints.py` tries them.
FOR_CHECKPOINTS = ("model.checkpoint", "model.module", "model.weights", "model.keep_defaults")
# These make a model of several parts, so `tests/parts/` tries them.
FOR_PARTS = ("model.parts", "lowering.fallback", "lowering.fallback_nodes", "lowering.headroom")
# A generative model has the only use for its group, so `tests/runtime/generation` tries those.
FIELDS = {key: field for key, field in options.walk(Settings) if not key.startswith("generation.")}


def keys_with(*effects):
    return [key for key in FIELDS if effect_of(key) in effects and key not in (*FOR_CHECKPOINTS, *FOR_PARTS)]


def write_model(path, seed=0):
    Path(f"{path}.data").unlink(missing_ok=True)
    model = support.proto(MODEL, seed=seed, w=(7, 3, 3, 3))
    onnx.save(model, path, save_as_external_data=True, location=f"{path}.data", size_threshold=500)


@pytest.fixture
def base():
    write_model("m.onnx")
    write_model("other.onnx", seed=1)
    for seed, folder in enumerate(("data", "other_data")):
        Path(folder).mkdir()
        np.save(f"{folder}/a.npy", np.random.default_rng(seed).random((8, 3, 8, 8), np.float32))
    files.write_json(Path("ranges.json"), {"format": 1, "ranges": {"s": 3.0, "x": 3.0}})
    np.save("labels.npy", np.arange(8) % 2)
    files.write_json(Path("processor/config.json"), {"id2label": {"0": "cat"}})
    Path("plan").touch()
    return Config(loader.resolve([])[0]).changed(BASE)


def needs(key):
    return NEEDS.get(key, NEEDS.get(key.rpartition(".")[0], {}))


def another_value(key, config):
    if key in VALUES:
        return VALUES[key]
    with pytest.raises(InputError) as refusal:  # its fix lists the choices
        config.changed({key: {"not": "valid"}})
    words = re.findall(r"\w+", refusal.value.fix)
    for value in (*GUESSES, *words, "plan"):
        try:
            if operator.attrgetter(key)(config.changed({key: value}).settings) != operator.attrgetter(key)(
                config.settings
            ):
                return value
        except InputError:
            continue
    pytest.fail(f"add a value for {key} to VALUES")


def run(config):
    record = runner.run(copy.deepcopy(config.values), Path("run").absolute())
    assert record.exit_code == 0, record.error
    return record


def state(config):
    return StalenessChecker().target(config.settings).state


def store_notices(config):
    """Whether a run that builds nothing finds that the store lacks something."""
    before = set(Path("engines").glob("*/*"))
    record = runner.run(config.changed({"stages": ["benchmark"], "export.to": None}).values, Path("run").absolute())
    lacks_engine = record.build.facts is None or record.build.facts.engine is None
    return lacks_engine or set(Path("engines").glob("*/*")) != before


def test_whatever_reaches_the_engine_is_noticed_by_both_and_how_it_is_checked_by_status(base):
    by_need = {}
    for key in keys_with(Effect.ENGINE, Effect.EXPORT):
        by_need.setdefault(repr(needs(key)), []).append(key)
    missed = []
    for keys in by_need.values():
        run(config := base.changed(needs(keys[0])))
        assert (state(config), store_notices(config)) == ("current", False)
        for key in keys:
            changed = config.changed({key: "tensorrt" if key == "backend" else another_value(key, config)})
            if state(changed) == "current" or (
                effect_of(key) is Effect.ENGINE and key not in NOT_TRIED_ON_THE_STORE and not store_notices(changed)
            ):
                missed.append(key)
    assert not missed, missed


def test_nothing_else_is_noticed_by_either(base):
    built = run(base)
    pin = support.read_json("dist/export.json")["source_sha256"]
    keys = [key for key in keys_with(Effect.RUN, Effect.HOST) if key not in ("require_gpu", "model.sha256")]
    changed = base.changed({key: another_value(key, base) for key in keys} | {"model.sha256": pin})
    shutil.copytree(".", "moved", ignore=shutil.ignore_patterns("engines", "run", "moved"))
    changed = changed.changed({"model.onnx": "moved/m.onnx"})
    assert (state(changed), store_notices(changed)) == ("current", False)
    keys = [key for key in keys_with(Effect.EXPORT) if not needs(key) and key != "verify.metric"]
    checked_otherwise = changed.changed({key: another_value(key, base) for key in keys} | {"baseline": None})
    assert run(checked_otherwise.changed({"export.to": None})).build.facts.engine == built.build.facts.engine


@pytest.mark.parametrize("name", ["m.onnx", "m.onnx.data", "data/a.npy"])
def test_a_change_in_any_file_is_noticed_by_both(base, name):
    run(config := base.changed(NEEDS["calibration"]))
    if name == "m.onnx":
        Path(name).write_bytes(Path(name).read_bytes().replace(b"Sigmoid", b"Dropout"))
    else:
        shutil.copy({"m.onnx.data": "other.onnx.data", "data/a.npy": "other_data/a.npy"}[name], name)
    assert (state(config), store_notices(config)) == ("stale", True)
