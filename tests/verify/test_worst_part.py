"""A verdict rests on the worst class, flag and channel, on what is declared, and on enough real evidence."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

from benchmarks import narrow_damage
from pipeline.config.verify import VerifySettings
from pipeline.data.input_cases import Case
from pipeline.verify import verdict_rules
from pipeline.verify.metrics.groups import worst_group
from pipeline.verify.metrics.output_origins import OutputOrigin, find_output_origins
from pipeline.verify.metrics.tensor_errors import TOLERANCES, scales
from pipeline.verify.verdict import tolerance_for
from tests import support
from tests.verify.judging import judge, normal, rounded, yolo

both = pytest.mark.parametrize("precision", ["fp16", "int8"])


@both
@pytest.mark.parametrize("make", narrow_damage.SCENARIOS, ids=lambda make: make.__name__)
def test_damage_to_one_small_part_fails_and_rounding_passes(make, precision):
    scenario = make(narrow_damage.ROUNDING[precision], np.random.default_rng(0))
    assert scenario.check(scenario.healthy, precision).reason is None
    assert scenario.check(scenario.damaged, precision).status == "failed"


def test_a_lost_rare_class_is_named_although_the_budget_is_met():
    scenario = narrow_damage.rare_class(0, np.random.default_rng(0))
    check = scenario.check(scenario.damaged, "int8")
    assert check.summary == "same top-1 on 250 of 256"
    assert "for class 0: only 0 of 6 match" in check.reason
    assert 0 in scenario.expected[8 * check.failing_case :][:8].argmax(axis=1)


def test_classes_that_lose_answers_at_the_budgets_rate_are_not_blamed():
    rng = np.random.default_rng(0)
    sizes = rng.integers(1, 30, (200, 50))
    draws = [{str(k): (n - rng.binomial(n, 0.05), n) for k, n in enumerate(row)} for row in sizes]
    assert not any(worst_group(groups, 0.15) for groups in draws)
    assert worst_group(draws[0] | {"rare": (0, 5)}, 0.15) == "rare"
    assert worst_group({"large": (700_000, 1_000_000)}, 0.15) == "large"


def test_a_rare_boolean_flag_counts_by_itself():
    flags = np.zeros((1000, 4), bool)
    flags[:500, 0], flags[:6, 3] = True, True
    assert "for flag 3: only 0 of 6" in judge(flags, flags & [True, True, True, False]).reason


@pytest.mark.parametrize("samples", [1, 2, 8, 64])
@pytest.mark.parametrize("classes", [3, 10, 1000])
@pytest.mark.parametrize("variation", [0.01, 1])
def test_a_logit_that_is_small_by_chance_keeps_the_scale_of_the_others(samples, classes, variation):
    for seed in range(5):
        logits = normal(1, classes, seed=seed) + variation * normal(samples, classes, seed=seed + 10)
        assert judge(logits, rounded(logits), op="Gemm").reason is None


def test_a_guess_adds_to_the_limits_of_a_plain_tensor_and_a_declaration_replaces_them():
    scores = normal(1, 2, 32, 32)
    guessed, declared = (judge({"logits": scores}, {"logits": 1.03 * scores}, task=task) for task in (None, "masks"))
    assert [(x.outputs[0].task, x.outputs[0].guessed, x.status) for x in (guessed, declared)] == [
        ("masks", True, "failed"),
        ("masks", False, "passed"),
    ]


def test_a_cache_of_three_heads_is_no_image():
    cache = {"present.0.key": normal(1, 3, 32, 64)}
    assert judge(cache, cache).outputs[0].task == "tensors"


@pytest.mark.parametrize(
    ("metadata", "objectness", "end"),
    [({"task": "pose", "names": "{0: 'a', 1: 'b'}"}, False, 6), ({"stride": "32", "names": "['a', 'b']"}, True, 7)],
)
def test_the_files_metadata_gives_the_task_and_the_layout(metadata, objectness, end):
    model = support.graph("g (float[1,500,9] x) => (y) { y = Identity(x) }")
    model.metadata_props.update(metadata)
    rows = np.random.default_rng(0).random((1, 500, 9), np.float32)  # by its values, anything
    (measure,) = verdict_rules.choose_metrics([Case("", {}, {}, True)], [{"y": rows}], find_output_origins(model))
    assert (measure.task, measure.guessed) == ("detections", False)
    assert (measure.head.objectness, measure.head.end, measure.head.centres) == (objectness, end, True)


@pytest.mark.parametrize("key", ["max_error", "rms_error", "min_agreement", "min_psnr_db"])
@both
def test_setting_one_limit_changes_no_other(key, precision):
    tolerance = tolerance_for(VerifySettings(**{key: 0.9}), precision)
    assert tolerance == dataclasses.replace(TOLERANCES[precision], **{key: 0.9}, asked=(key,))


def test_a_budget_for_classes_does_not_loosen_the_cosine_of_another_output():
    outputs = {"logits": normal(64, 100), "embedding": normal(64, 128)}
    turned = outputs | {"embedding": outputs["embedding"] + 0.1 * normal(64, 128, seed=1)}
    assert "points another way" in judge(outputs, turned, min_agreement=0.9, rms_error=1).reason


def check_with_a_second_case(expected, actual, precision="fp16", op="Gemm", **second):
    """The first case is real and matches; `actual` is the result of the second."""
    cases = [Case("data", {}, {}, True, len(expected), len(expected)), Case("max", {}, {}, False, len(expected), 0)]
    cases[1] = dataclasses.replace(cases[1], **second)
    outputs = [{"y": expected}] * 2
    measures = verdict_rules.choose_metrics(cases, outputs, {"y": OutputOrigin(op)})
    return verdict_rules.VerdictRules(measures, TOLERANCES[precision]).check(
        cases, outputs, [{0: outputs[0]}, {0: {"y": actual}}]
    )


def test_invented_inputs_look_for_shape_faults_and_do_not_decide_answers():
    logits = normal(16, 100)
    noisy = logits + 0.1 * normal(16, 100, seed=1)
    assert check_with_a_second_case(logits, noisy).summary == "same top-1 on 16 of 16"
    assert check_with_a_second_case(logits, noisy).status == "passed"
    assert check_with_a_second_case(logits, noisy, real=True).status == "failed"
    last_row_lost = logits * (np.arange(16) < 15)[:, None]
    for wrong in (last_row_lost, logits[:8], logits * np.nan):
        assert "were invented" in check_with_a_second_case(logits, wrong).reason


def test_an_invented_input_that_the_source_model_cannot_take_decides_nothing():
    cases = [Case("data", {}, {}, True), Case("max", {}, {}, False, 1, 0)]
    expected = [{"y": normal(1, 4)}, {"y": np.full((1, 4), np.nan, np.float32)}]
    check = verdict_rules.VerdictRules(verdict_rules.choose_metrics(cases, expected, {}), TOLERANCES["fp16"]).check
    assert check(cases, expected, [{0: expected[0]}] * 2).status == "passed"
    assert check([cases[0]] * 2, expected, [{0: expected[0]}] * 2).status == "failed"


def test_stretched_images_are_held_to_the_full_psnr():
    images = np.random.default_rng(0).random((2, 3, 32, 32), np.float32)
    assert "PSNR of 26.0 dB" in check_with_a_second_case(images, images + 0.05, "int8", "", stretched=True).reason


def test_a_row_of_nan_matches_but_an_output_of_nothing_else_proves_nothing():
    row, gaps = normal(1, 4), np.full((1, 4), np.nan, np.float32)
    assert judge([gaps, row], [gaps, row]).status == "passed"
    assert "only NaN or infinite values" in judge([gaps, gaps], [gaps, gaps]).reason


def test_padding_is_left_out_of_hidden_states_but_not_of_a_vector_of_the_same_length():
    feeds = {"attention_mask": (np.arange(32) < 20)[None].astype(np.int64)}
    states, vector = normal(1, 32, 64), normal(1, 32)
    check = judge(states, states * feeds["attention_mask"][..., None], op="LayerNormalization", feeds=feeds)
    assert (check.status, check.summary) == ("passed", "cosine 1.00000 or more on 20 vectors")
    assert judge(vector, vector * feeds["attention_mask"], op="LayerNormalization", feeds=feeds).status == "failed"


def test_a_decoders_new_tokens_are_the_last_of_its_mask():
    feeds = {"input_ids": np.ones((1, 4), np.int64), "attention_mask": np.int64([[1, 1, 1, 1, 1, 1, 0, 0]])}
    logits = normal(1, 4, 50)
    assert judge(logits, logits, op="MatMul", feeds=feeds).summary == "same token at 2 of 2 positions"


def test_a_quantized_check_says_what_it_saw_too_few_of():
    def shortfalls(outputs, op=""):
        return " ".join(judge(outputs, outputs, "int8", op).shortfalls)

    one_class, both_classes = (np.eye(2, dtype=np.float32)[np.arange(64) % count] for count in (1, 2))
    assert "only 1 of the classes" in shortfalls(one_class, "Softmax")
    assert "only 8 of the 20 answers" in shortfalls(both_classes[:8], "Softmax")
    assert "only 2 of the 20 objects" in shortfalls(yolo())
    assert shortfalls(both_classes, "Softmax") == shortfalls([yolo()] * 10) == ""


def test_an_int8_classifier_that_was_checked_on_one_class_is_not_exported(cli):
    text = "g (float[8,16] x) => (float[8,2] y) { m = MatMul(x, w) y = Softmax(m) }"
    support.save(Path("m.onnx"), text, w=np.tile(np.float32([[1, -1]]), (16, 1)))
    sides = np.where(np.arange(64) % 2, 1, -1)[:, None]
    np.save("both.npy", np.abs(normal(64, 16)) * sides.astype(np.float32))
    np.save("one.npy", np.abs(normal(64, 16, seed=1)))
    int8 = ("model.onnx=m.onnx", "precision=int8", "calibration.data=both.npy", "export.to=out")
    cli(*int8, "verify.data=one.npy").refused("only 1 of the classes", "verify.data=", code=4)
    assert not list(Path().glob("out/**/export.json"))
    cli(*int8, "verify.data=both.npy").ok()
    assert list(Path().glob("out/**/export.json"))


@pytest.mark.parametrize(("means", "lacks_classes"), [((100, 20, 5), False), ((8, -4, -4), True), ((2, -10, -8), True)])
def test_a_regression_is_not_asked_for_classes_but_logits_are(means, lacks_classes):
    outputs = np.float32(means + np.random.default_rng(0).standard_normal((64, 3)))
    check = judge(outputs, outputs, "int8", "Gemm", feeds={"x": np.ones((64, 20), np.float32)})
    assert any("only 1 of the classes" in text for text in check.shortfalls) == lacks_classes


@pytest.mark.filterwarnings("error")
def test_a_mask_of_the_lowest_float_beside_small_values_is_measured_without_overflow():
    values = np.ones((4, 256), np.float32)
    values[2:] = np.finfo(np.float32).min
    assert scales(values)[:, 0].tolist() == [1, 1, *[np.finfo(np.float32).max] * 2]
