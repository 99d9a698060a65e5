"""Each task's measure passes rounding, and fails a changed answer under the loosest default limits too."""

import random

import ml_dtypes
import numpy as np
import pytest

from pipeline.config.verify import TASKS
from pipeline.core.errors import InputError
from pipeline.verify import metrics
from pipeline.verify.metrics.output_origins import OutputOrigin, find_output_origins
from tests import support
from tests.verify.judging import judge, normal, rounded, softmax, yolo

both = pytest.mark.parametrize("precision", ["fp16", "int8"])
PHOTO = {"x": np.zeros((1, 3, 32, 32), np.float32)}
IDS = {"ids": np.zeros((1, 32), np.int64)}


def test_every_measure_can_be_declared():
    assert set(TASKS) == set(metrics.METRICS)


@pytest.mark.parametrize(
    ("body", "task"),
    [
        ("p = GlobalAveragePool(a) f = Flatten(p) m = MatMul(f, head) y = Add(m, half)", "classes"),
        ("p = GlobalAveragePool(a) f = Flatten(p) m = MatMul(f, head) y = ArgMax<axis=1>(m)", "classes"),
        ("p = GlobalAveragePool(a) y = Flatten(p)", "embeddings"),
        ("p = GlobalAveragePool(a) f = Flatten(p) m = MatMul(f, head) y = LpNormalization(m)", "embeddings"),
        ("p = GlobalAveragePool(a) f = Flatten(p) m = MatMul(f, head) y = Tanh(m)", "tensors"),
        ("y = Conv(a, five)", "masks"),
        ("c = Conv(a, one) y = Sigmoid(c)", "masks"),
        ("c = Conv(a, five) m = ArgMax<axis=1, keepdims=0>(c) y = Cast<to=2>(m)", "masks"),
        ("c = Conv(a, three) y = Sigmoid(c)", "images"),
        ("c = Conv(a, three) s = Sigmoid(c) m = Mul(s, white) y = Cast<to=2>(m)", "images"),
        ("y = Identity(a)", "tensors"),
    ],
)
def test_the_task_is_inferred_from_the_graph_and_its_outputs(body, task):
    heads = {"one": (1, 16, 1, 1), "three": (3, 16, 1, 1), "five": (5, 16, 1, 1), "head": (16, 20)}
    text = f"g (float[2,3,32,32] x) => (y) {{ b = Conv(x, w) a = Relu(b) {body} }}"
    model = support.graph(text, w=(16, 3, 1, 1), half=np.float32(0.5), white=np.float32(255), **heads)
    feeds = {"x": normal(2, 3, 32, 32)}
    outputs = support.evaluate(model, **feeds)
    assert judge(outputs, outputs, feeds=feeds, ending=find_output_origins(model)["y"]).outputs[0].task == task


def test_a_task_can_be_declared_for_the_model_or_for_an_output():
    outputs = {"a": normal(4, 32), "b": normal(4, 32), "c": normal(4, 2, 3)}
    assert [row.task for row in judge(outputs, outputs, task="classes").outputs] == ["classes", "classes", "tensors"]
    found = judge(outputs, outputs, op="Gemm", task={"b": "embeddings", "c": "tokens"})
    assert [row.task for row in found.outputs] == ["classes", "embeddings", "tokens"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"task": "detections"}, "cannot be read as detections"),
        ({"task": {"z": "classes"}}, "not an output"),
        ({"min_agreement": 0.9}, "min_agreement cannot apply"),
        ({"min_psnr_db": 30}, "min_psnr_db cannot apply"),
    ],
)
def test_what_cannot_apply_is_refused(settings, words):
    with pytest.raises(InputError, match=words):
        judge(normal(2, 3, 4), normal(2, 3, 4), **settings)


def test_classes_that_are_near_zero_in_every_row_have_no_scale_of_their_own():
    logits = normal(1, 1000) + 0.001 * normal(8, 1000)
    found = judge(logits, rounded(logits, 0.005), op="Gemm")
    assert (found.status, found.summary) == ("passed", "same top-1 on 8 of 8")


@pytest.mark.parametrize("form", [lambda x: x, softmax, lambda x: x - 100])
def test_a_near_tie_may_fall_either_way_but_a_small_lead_may_not(form):
    def swapped(lead):
        logits = normal(4, 100)
        logits[0, :2] = 5 + lead, 5
        other = logits.copy()
        other[0, :2] = 5, 5 + lead
        return judge(form(logits.astype(float)), form(other.astype(float)), op="Gemm")

    assert (swapped(0.01).status, swapped(0.01).summary) == ("passed", "same top-1 on 3 of 4 (1 more is a near tie)")
    assert "changes the answer: same top-1 on 3 of 4" in swapped(0.5).reason


@both
@pytest.mark.parametrize("op", ["Gemm", "Softmax", "Sigmoid"])
def test_flipped_two_class_answers_fail(precision, op):
    logits = 3 + 0.2 * normal(32, 2)
    form = {"Gemm": lambda x: x, "Softmax": softmax, "Sigmoid": lambda x: softmax(x)[:, :1]}[op]
    assert "changes the answer" in judge(form(logits), form(logits[:, ::-1]), precision, op).reason


@both
def test_a_best_class_swapped_with_the_fifth_fails(precision):
    logits = normal(16, 1000)
    wrong, order, rows = logits.copy(), np.argsort(-logits), np.arange(16)
    wrong[rows, order[:, 0]], wrong[rows, order[:, 4]] = logits[rows, order[:, 4]], logits[rows, order[:, 0]]
    found = judge(logits, wrong, precision, "Gemm")
    assert (found.status, found.outputs[0].top1_agreement, found.outputs[0].top5_agreement) == ("failed", 0, 1)


def test_a_budget_is_for_all_cases_together():
    expected = [np.eye(50, dtype=np.float32)[[index]] * 0.5 + 5 for index in range(40)]

    def status(changed, **limits):
        return judge(
            expected, [np.roll(x, n < changed) for n, x in enumerate(expected)], "int8", "Gemm", **limits
        ).status

    assert [status(2), status(3), status(3, min_agreement=0.9)] == ["passed", "failed", "passed"]


def test_a_topk_may_reorder_ties_only():
    expected = {"values": np.float32([[9, 8.99, 5, 3, 2]]), "indices": np.array([[4, 7, 1, 0, 2]])}
    for indices, status in (([7, 4, 1, 0, 9], "passed"), ([4, 7, 0, 1, 2], "failed"), ([9, 7, 1, 0, 2], "failed")):
        assert judge(expected, expected | {"indices": np.array([indices])}, op="TopK").status == status


@both
def test_tokens_are_counted_at_each_position(precision):
    logits = normal(1, 32, 500) - 40
    logits[0, np.arange(32), np.arange(32)] = -35
    wrong = logits.copy()
    wrong[0, 12:, 400] = -34.9
    assert judge(logits, rounded(logits), precision, "MatMul", feeds=IDS).status == "passed"
    assert "same token at 12 of 32 positions" in judge(logits, wrong, precision, "MatMul", feeds=IDS).reason
    padded = {"attention_mask": (np.arange(32) < 12)[None].astype(np.int64)}
    assert judge(logits, wrong, "int8", "MatMul", feeds=padded).summary == "same token at 12 of 12 positions"


def corners(boxes):
    return np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], axis=-1)


def with_background(rows, first):
    rest = np.maximum(1 - rows[..., 4:].sum(-1, keepdims=True), 0)
    return np.concatenate([rest, rows[..., 4:]][:: 1 if first else -1], axis=-1)


def listed(rows):
    """The two objects, and then faint ones, as rows of corners, score and label."""
    rows = rows[:, [0, *range(2, 21)]]
    scores = rows[..., 4:]
    return np.dstack([corners(rows[..., :4]), scores.max(-1), scores.argmax(-1) + 1]).astype(np.float32)


def finished(rows):
    rows = listed(rows)
    rows = rows[:, np.argsort(-rows[0, :, 4])]
    count = (rows[..., 4] > 0.25).sum(axis=1).astype(np.int32)
    return {"boxes": rows[..., :4], "scores": rows[..., 4], "labels": rows[..., 5].astype(np.int32), "count": count}


LAYOUTS = {
    "columns": lambda rows: rows.transpose(0, 2, 1),
    "rows": lambda rows: rows,
    "ssd": lambda rows: {"scores": with_background(rows, True), "boxes": corners(rows[..., :4]) / 640},
    "detr": lambda rows: {"logits": np.log(with_background(rows, False) + 1e-6), "pred_boxes": rows[..., :4] / 640},
    "topk": listed,
    "finished": finished,
}


def _set(row, columns, values):
    def spoil(rows):
        rows[0, row, columns] = values

    return spoil


@both
@pytest.mark.parametrize("layout", LAYOUTS)
def test_detections_are_matched_in_every_layout(layout, precision):
    form, rows = LAYOUTS[layout], yolo(objectness=False)
    found = judge(form(rows), form(rows.astype(np.float16).astype(np.float32)), precision)
    assert (found.status, found.summary) == ("passed", "2 of 2 objects")
    lost, moved, renamed = _set(2, 5, 0.1), _set(2, 0, 460), _set(2, [5, 6], [0, 0.72])
    for spoil in (lost, moved, renamed, _set(9, slice(4, None), [0, 0, 0.9, 0])):
        spoil(wrong := rows.copy())
        assert "changes the answer" in judge(form(rows), form(wrong), precision).reason


@both
@pytest.mark.parametrize("start", [0, 3])
def test_zeroed_objectness_fails_even_where_no_object_is_found(precision, start):
    rows = yolo()[:, start:]
    healthy = judge(rows, rows.astype(np.float16), precision)
    assert (healthy.status, len(healthy.caveats) > 0) == ("passed", bool(start) or precision == "int8")
    assert judge(rows, rows * np.float32([1, 1, 1, 1, 0, 1, 1, 1, 1]), precision).status == "failed"


def test_queries_that_find_nothing_may_move():
    rows = yolo(objectness=False)
    moved = rows.copy()
    moved[0, 50, :4] = 320
    assert judge(LAYOUTS["detr"](rows), LAYOUTS["detr"](moved)).status == "passed"


def test_a_list_of_objects_may_change_its_order_and_its_last_place():
    rows = listed(yolo(objectness=False))
    rows[0, 2:, 4] = np.linspace(0.6, 0.4, 18)
    other = rows[:, ::-1].copy()
    other[0, 0] = [5, 5, 9, 9, 0.4001, 3]
    assert judge(rows, other).summary == "20 of 20 objects"


def test_finished_lists_may_differ_in_length_at_the_threshold():
    def objects(count):
        boxes = np.float32([[0, 0, 9, 9], [20, 20, 40, 40]])
        return {"boxes": boxes[:count], "scores": np.float32([0.9, 0.501])[:count], "labels": np.arange(count)}

    assert judge(objects(2), objects(1), ending=OutputOrigin(sorted=True, min_score=0.5)).status == "passed"
    assert judge(objects(2), objects(1), ending=OutputOrigin(sorted=True, min_score=0.3)).status == "failed"


def test_suppression_may_keep_a_rival_box_but_not_for_every_object():
    rows = np.float32([[[100 * n, 0, 100 * n + 50, 50, 0.9, 2] for n in range(8)]])
    shift = np.float32([12, 0, 12, 0, 0, 0])
    assert judge(rows, rows + shift * (np.arange(8) == 0)[:, None]).status == "passed"
    assert "moves its boxes" in judge(rows, rows + shift).reason


def scene():
    classes = np.zeros((1, 64, 64), np.uint8)
    classes[:, 2:34, 2:62], classes[:, 44:58, 10:24] = 1, 1  # the second is 9% of the class
    classes[:, 44:54, 44:54] = 200
    return classes


MAPS = {
    "classes": lambda classes: classes,
    "one score": lambda classes: np.float32(0.05 + 0.9 * (classes[:, None] == 1)),
    "scores first": lambda classes: np.stack([classes == x for x in (0, 1, 200)], 1) * np.float32(0.5) + 5,
    "scores last": lambda classes: np.stack([classes == x for x in (0, 1, 200)], 3) * np.float32(0.5) + 5,
}


@both
@pytest.mark.parametrize("form", MAPS)
def test_a_mask_may_move_its_border_but_not_lose_an_object(form, precision):
    nudged, lost = scene(), scene()
    nudged[:, 34, 2:20], lost[:, 40:, :30] = 1, 0
    wanted, *others = ({"mask": MAPS[form](x)} for x in (scene(), nudged, lost))
    assert judge(wanted, others[0], precision, task="masks", max_error=9, rms_error=9).status == "passed"
    assert "changes the answer: mean IoU" in judge(wanted, others[1], precision, max_error=9, rms_error=9).reason


@both
def test_a_class_map_shifted_by_three_fails(precision):
    found = judge(scene(), scene() + 3, precision)
    assert (found.status, found.outputs[0].task, found.outputs[0].iou) == ("failed", "masks", 0)


def test_images_are_held_to_a_psnr():
    image = np.random.default_rng(0).random((2, 32, 32, 3), np.float32)
    found = judge(image, image + 0.02, "int8")
    assert (found.summary, found.outputs[0].psnr_db) == ("PSNR 34.0 dB or more on 2 images", pytest.approx(34, abs=0.1))
    assert "PSNR of 34.0 dB, limit 35" in judge(image, image + 0.02, "int8", min_psnr_db=35).reason
    assert "limit 30" in judge(image, image + np.float32([0, 0.05])[:, None, None, None], "int8").reason
    pixels = np.uint8(image * 250)
    assert [judge(pixels, pixels + step, "fp32").status for step in (1, 3)] == ["passed", "failed"]


@both
def test_one_embedding_that_points_another_way_fails(precision):
    vectors = normal(64, 128)
    assert judge(vectors, rounded(vectors), precision, "LayerNormalization").status == "passed"
    wrong = vectors.copy()
    wrong[5] += 0.4 * normal(128, seed=1)
    assert "points another way" in judge(vectors, wrong, precision, "LayerNormalization").reason


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    ("spoil", "words"), [(lambda x: x[:, :-1], "has shape"), (lambda x: x * np.nan, "NaN"), (lambda x: 0 * x, "")]
)
def test_no_task_passes_nonsense(task, spoil, words):
    forms = {"detections": yolo(), "classes": normal(4, 9), "masks": normal(1, 2, 32, 32), "rankings": normal(4, 2)}
    expected = {"y": forms.get(task, normal(2, 8, 32))}
    if task == "spans":
        expected = {"starts": normal(4, 9), "ends": normal(4, 9, seed=1)}
    actual = {name: spoil(array) for name, array in expected.items()}
    assert words in judge(expected, actual, "int8", task=task).reason


def test_boxes_in_fp16_or_with_their_corners_out_of_order_still_match():
    rows = np.float32([[[600, 600, 100, 50, 0.9, 2], [0, 0, 640, 640, 0.8, 3]]])
    assert judge(rows.astype(np.float16), (rows + np.float32([1, 1, 1, 1, 0, 0])).astype(np.float16)).status == "passed"


def test_eight_bit_outputs_are_pictures_or_class_maps_by_how_they_were_made():
    values = np.random.default_rng(0).integers(0, 200, (1, 32, 32), np.uint8)
    found = {op: judge({"mask": values}, {"mask": values + 1}, op=op) for op in ("ArgMax", "", "Sigmoid")}
    assert [(x.outputs[0].task, x.status) for x in found.values()] == [("masks", "failed")] * 2 + [("images", "passed")]
    assert judge(np.float32(scene()), np.float32(scene()), op="ArgMax").outputs[0].task == "masks"


def judge_at_random(seed):
    """Outputs of any shape, type and range, which often share their leading dimensions as a detector's do."""
    pick, sizes = random.Random(seed).choice, [1, 1, 2, 3, 4, 4, 6, 16, 40] * 3 + [0]
    shared, forms = [pick(sizes[:4]), pick(sizes), pick(sizes), pick(sizes[:9])], {}
    for _ in range(pick([1, 1, 2, 3, 4])):
        shape = (shared[: pick([0, 2, 2, 4])] + [pick(sizes) for _ in range(4)])[: pick([0, 1, 2, 2, 3, 3, 4])]
        dtype = pick(["float32"] * 4 + ["float16", "float64", "int64", "uint8", "bool"])
        span = pick([(0, 1), (0, 1), (-5, 5), (0, 200), (0, 0)])
        forms[pick(["y", "logits", "boxes", "scores", "mask", "hidden"])] = shape, dtype, span

    def outputs(side):
        rng = np.random.default_rng([seed, side])
        made = {name: np.asarray(rng.uniform(*span, shape)) for name, (shape, _, span) in forms.items()}
        return {x: made[x].astype(float if "float" in t else int).astype(t) for x, (_, t, _) in forms.items()}

    op = pick(["", "Gemm", "Softmax", "Sigmoid", "ArgMax", "TopK", "Concat", "LayerNormalization"])
    options = pick(["fp32", "int8"]), op, pick([None] * 5 + [*TASKS]), pick([PHOTO, IDS])
    try:
        same = judge(outputs(0), outputs(0), *options)
    except InputError as error:
        assert options[2] and "cannot be read as" in error.message
    else:
        assert same.status == "passed", (same.reason, forms, options[:3])
        assert judge(outputs(0), outputs(1), *options).summary


@pytest.mark.filterwarnings("error")
def test_any_outputs_match_themselves_and_other_values_raise_nothing():
    for seed in range(400):
        judge_at_random(seed)


@pytest.mark.parametrize(
    ("actual", "status"),
    [
        ([1, np.nan, np.inf, 4], "passed"),
        ([1, np.nan, -np.inf, 4], "failed"),
        ([1, 0, np.inf, 4], "failed"),
        ([np.nan, np.nan, np.inf, 4], "failed"),
        ([3, np.nan, np.inf, 4], "failed"),
    ],
)
def test_nan_and_infinity_match_only_where_the_source_model_has_the_same(actual, status):
    assert judge(np.float32([1, np.nan, np.inf, 4]), np.float32(actual)).status == status


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_boxes_smaller_than_the_rounding_of_their_place_survive_it_but_no_real_move(precision, dtype):
    rows, rng = yolo(), np.random.default_rng(1)
    rows[0, :100, :2], rows[0, :100, 2:4], rows[0, :100, 4:6] = rng.uniform(0, 640, (100, 2)), 0.1, 0.9
    assert judge(rows, rows.astype(dtype).astype(np.float32), precision).status == "passed"
    moved = rows.copy()
    moved[0, :100, 0] *= 1 + 8 * float(ml_dtypes.finfo(dtype).eps)
    assert "changes the answer" in judge(rows, moved, precision).reason
