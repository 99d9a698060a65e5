"""What passes, what fails, and the inputs that it is decided on."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pipeline.config.preprocess import PreprocessSettings
from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.signature.info import TensorInfo
from pipeline.data import batching, data_files
from pipeline.graph.analysis import input_ranges
from pipeline.graph.execution import synthetic
from pipeline.graph.files import load
from pipeline.runtime.statistics import latency_stats
from pipeline.verify.metrics.tensor_errors import TOLERANCES, compare
from tests import support

rng = np.random.default_rng(0)


def check(expected, actual, precision="fp16"):
    return compare("y", expected, actual, TOLERANCES[precision])


def detector_output():
    rows = np.random.default_rng(0).random((1, 500, 9), np.float32) * np.array(
        [640] * 4 + [0.02] + [0.9] * 4, np.float32
    )
    rows[0, :3] = [
        [100, 100, 50, 50, 0.9, 0.9, 0, 0, 0],
        [102, 100, 50, 50, 0.8, 0.9, 0, 0, 0],
        [400, 300, 80, 40, 0.8, 0, 0.9, 0, 0],
    ]
    return rows


@pytest.mark.parametrize("transposed", [False, True])
def test_rounding_passes_but_wrong_scores_beside_right_boxes_fail(transposed):
    expected, wrong = detector_output(), detector_output()
    wrong[0, 7, 6] += 0.2
    expected, wrong = (item.transpose(0, 2, 1) if transposed else item for item in (expected, wrong))
    assert check(expected, expected.astype(np.float16)).problem is None
    assert check(expected, expected.astype(np.float16), "fp32").problem
    assert "instead of" in check(expected, wrong).problem


def test_small_scores_that_are_all_zeroed_fail():
    expected = detector_output()[:, 3:]
    assert check(expected, expected * np.array([1, 1, 1, 1, 0, 1, 1, 1, 1], np.float32)).problem


def test_a_channel_that_relu_has_almost_switched_off_does_not_fail():
    before = rng.standard_normal((1, 16, 32, 32)).astype(np.float32) * 3
    before[:, 0] -= before[:, 0].max() - 0.01
    assert check(np.maximum(before, 0), np.maximum(before + 0.005, 0)).problem is None


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda x: x[:1], "shape"),
        (lambda x: np.where(x > 2, np.nan, x), "NaN"),
        (lambda x: x / (x < 2), "infinite"),
        (lambda x: x * 1.03, "RMS"),
    ],
)
@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_faults_fail_at_any_scale(spoil, words, scale):
    expected = np.random.default_rng(0).standard_normal((4, 500)).astype(np.float32)
    with np.errstate(all="ignore"):
        assert words in check(expected * np.float32(scale), spoil(expected) * np.float32(scale)).problem


def test_integer_outputs_allow_a_few_near_ties_only():
    labels = np.arange(1000) % 7
    assert check(labels, np.where(np.arange(1000) < 3, 9, labels)).problem is None
    assert "differs in" in check(labels, labels + 1).problem


def test_percentiles_are_samples():
    assert files.plain(latency_stats(np.arange(1.0, 101))) == {
        "min": 1,
        "mean": 50.5,
        "median": 50.5,
        "p90": 90,
        "p95": 95,
        "p99": 99,
        "max": 100,
    }


def test_synthetic_inputs_suit_their_uses():
    text = """g (int64[2,50] ids, int64[2,50] attention_mask, float[50] p)
        => (float[100,4] e, float[2,50] m, float[50] l) {
        flat = Reshape(ids, all) e = Gather(table, flat) m = Cast<to=1>(attention_mask) l = Log(p) }"""
    model = support.graph(text, all=[-1], table=(10, 4))
    inputs = [input_ranges.with_domain(model, item) for item in load.describe(model).inputs]
    feeds = synthetic.feeds(inputs, {item.name: item.shape for item in inputs}, 0)
    assert set(feeds["ids"].flat) == set(range(10))
    assert set(feeds["attention_mask"].flat) == {0, 1}
    assert feeds["attention_mask"][:, 0].all()
    assert feeds["p"].min() > 0


@pytest.mark.parametrize(
    ("body", "words"), [("y = Sub(x, x)", "is constant"), ("z = Sub(x, x) y = Add(z, w)", "ignores the input")]
)
def test_an_output_that_proves_little_passes_with_a_warning(cli, body, words):
    support.save(Path("m.onnx"), f"g (float[2,4] x) => (float[2,4] y) {{ {body} }}", w=(2, 4))
    assert words in cli("model.onnx=m.onnx", "stages=[verify]").ok().notes


@pytest.mark.parametrize(
    ("body", "words"),
    [("y = Softmax<axis=0>(x)", "samples mix"), ("y = Reshape(x, flat)", "does not follow the batch")],
)
def test_a_model_that_breaks_its_batch_fails_if_the_user_asked_for_one(cli, body, words):
    support.save(Path("m.onnx"), f"g (float[n,4] x) => (float[?,?] y) {{ {body} }}", flat=[1, -1])
    cli("model.onnx=m.onnx", "batch=[1,2,4]").refused(words, code=4)
    assert words in cli("model.onnx=m.onnx", "shapes=x:3x4").ok().notes


def test_a_source_model_that_gives_nothing_but_nan_fails(cli):
    support.save(Path("m.onnx"), "g (float[2,4] x) => (float[2,4] y) { e = Exp(x) n = Neg(e) y = Sqrt(n) }")
    cli("model.onnx=m.onnx").refused("in the source model itself", "verify.data", code=4)


IMAGES = [TensorInfo("x", "float32", ("n", 3, 8, 8))]


def batches(path, batch=1, inputs=IMAGES, **preprocess):
    point = {item.name: (batch, *item.shape[1:]) for item in inputs}
    return [
        batch.feeds
        for batch in batching.DataLoader(
            data_files.find(Path(path)), inputs, point, PreprocessSettings(**preprocess)
        ).batches()
    ]


def test_images_are_letterboxed_and_normalized_as_declared():
    Path("photos").mkdir()
    Image.new("RGB", (40, 20), (255, 0, 51)).save("photos/Wide é.PNG")
    Path("photos/notes.txt").write_text("not data", encoding="utf-8")
    Path("photos/._Wide.png").write_bytes(b"what macOS leaves")
    (batch,) = batches("photos", resize="letterbox", channels="bgr", mean=(0.2,), std=(0.5,))
    np.testing.assert_allclose(batch["x"][0, :, 4, 4], [0, -0.4, 1.6], atol=1e-5)
    np.testing.assert_allclose(batch["x"][0, :, 0, 4], (114 / 255 - 0.2) / 0.5, atol=1e-5)


@pytest.mark.parametrize("shape", [(3, 3, 8, 8), (3, 1, 3, 8, 8)])
def test_arrays_are_regrouped_into_batches(shape):
    np.save("d.npy", np.arange(3.0).reshape(3, *[1] * (len(shape) - 1)) * np.ones(shape))
    assert [batch["x"][:, 0, 0, 0].tolist() for batch in batches("d.npy", 2)] == [[0, 1], [2, 2]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(), (7,), (3, 400), (2, 64, 64), (1, 3, 32, 32)])
@pytest.mark.parametrize("density", [0, 0.001, 0.3, 1])
@pytest.mark.parametrize("size", [1e-42, 1e-6, 1, 1e30])
def test_no_reference_makes_the_comparison_blind(shape, density, size):
    rng = np.random.default_rng(0)
    expected = np.asarray(rng.standard_normal(shape) * (rng.random(shape) < density) * size, np.float32)
    wrong = expected.copy()
    wrong.flat[0] += 3 * (np.abs(expected).max() or 1)
    assert compare("y", expected, expected.copy(), TOLERANCES["int8"]).problem is None
    assert compare("y", expected, wrong, TOLERANCES["int8"]).problem


def test_bad_data_is_refused_with_the_cause():
    two = [*IMAGES, TensorInfo("ids", "int64", ("n", 4))]
    np.save("layout.npy", np.zeros((1, 8, 8, 3)))
    np.save("objects.npy", np.array([{}]))
    np.savez("missing.npz", x=np.zeros((1, 3, 8, 8)))
    np.savez("floats.npz", x=np.zeros((1, 3, 8, 8)), ids=np.zeros((1, 4)))
    np.save("large.npy", np.array([[1, 2, 3, 70_000]]))
    Path("broken.jpg").write_bytes(b"\xff\xd8")
    Path("empty").mkdir()
    for name, inputs, words in [
        ("layout.npy", IMAGES, "holds 1x8x8x3"),
        ("objects.npy", IMAGES, "Python objects"),
        ("missing.npz", two, "no data for: ids"),
        ("floats.npz", two, "holds float64"),
        ("large.npy", [TensorInfo("ids", "uint8", ("n", 4))], "holds 70000, which its type uint8"),
        ("large.npy", [TensorInfo("ids", "float16", ("n", 4))], "holds 70000, which its type float16"),
        ("broken.jpg", IMAGES, "cannot read the image"),
        ("empty", IMAGES, "holds no data"),
    ]:
        with pytest.raises(InputError, match=words):
            batches(name, inputs=inputs)


def test_real_data_reaches_every_corner_and_decides_the_ranges(cli):
    support.save(Path("m.onnx"), "g (float[n,4] x) => (float[n,4] y) { s = Mul(x, x) y = Sqrt(s) }")
    np.save("loud.npy", rng.uniform(200, 400, (6, 4)))
    run = cli("model.onnx=m.onnx", "precision=fp16", "batch=[1,2,4]", "verify.data=loud.npy").ok()
    assert [(case["shapes"]["x"][0], case["real"]) for case in run["verify"]["cases"]] == [(2, True)] * 3 + [
        (1, True),
        (4, True),
    ]
    assert (run["build"]["ranges_from"], len(run["build"]["kept_fp32"])) == ("real inputs", 2)


def test_an_output_that_has_nothing_to_do_with_the_batch_passes(cli):
    text = "g (float[n,4] x, float gain) => (float[n,4] y, float twice) { twice = Add(gain, gain) y = Mul(x, twice) }"
    run = cli(f"model.onnx={support.save(Path('m.onnx'), text)}", "batch=[1,2,4]", "stages=[verify]").ok()
    assert run["verify"]["samples_independent"]


def test_the_run_says_which_task_it_judged_and_how_little_synthetic_inputs_prove(cli):
    support.save(Path("m.onnx"), "g (float[4,8] x) => (float[4,5] y) { y = MatMul(x, w) }", w=(8, 5))
    run = cli("model.onnx=m.onnx", "stages=[verify]").ok()
    assert "compared as classes ('y'), which is a guess" in run.notes and "the inputs are synthetic" in run.notes
    declared = cli("model.onnx=m.onnx", "stages=[verify]", "verify.task={y:embeddings}").ok()["verify"]["graph"]
    assert (run["verify"]["graph"]["summary"], declared["outputs"][0]["task"]) == ("same top-1 on 8 of 8", "embeddings")


def test_an_engine_whose_answers_are_flipped_fails_at_the_limits_of_int8(cli, gpu_host):
    text = "g (float[16,8] x) => (float[16,2] y) { m = MatMul(x, w) y = Add(m, level) }"
    weights = rng.standard_normal((8, 2)).astype(np.float32)
    for name, columns in (("right", weights), ("flipped", weights[:, ::-1].copy())):
        support.save(Path(f"{name}.onnx"), text, w=columns, level=np.float32(50))
    plan = cli("model.onnx=flipped.onnx", "stages=[build]", env=gpu_host).ok()["build"]["engine"]
    run = cli("model.onnx=right.onnx", f"engine={plan}", "precision=int8", "stages=[verify]", env=gpu_host)
    run.refused("the engine does not match", "another largest column on 32", code=4)
