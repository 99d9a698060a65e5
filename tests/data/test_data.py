"""Data as users keep it."""

import itertools
import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pipeline.config.preprocess import PreprocessSettings
from pipeline.core.errors import InputError
from pipeline.core.signature.info import TensorInfo
from pipeline.core.signature.shapes import ShapeRange, corner
from pipeline.data import batching, data_files, json_lines
from pipeline.data.input_cases import SamplingPlan, drawn_cases
from pipeline.data.user_data import UserData
from pipeline.graph.vision.images import SUFFIXES, ImageInput

GREY = [TensorInfo("x", "float32", ("n", 1, 8, 8))]
TEXT = [TensorInfo(name, "int64", ("n", "length")) for name in ("input_ids", "attention_mask")]


def grey(path, level, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (8, 8), level).save(path, **options)


def levels(path, count=None, batch=1, **options):
    found = batching.DataLoader(
        data_files.find(Path(path)), GREY, {"x": (batch, 1, 8, 8)}, PreprocessSettings(scale=1), **options
    ).batches()
    return [round(float(x)) for item in itertools.islice(found, count) for x in item.feeds["x"].mean(axis=(1, 2, 3))]


@pytest.mark.windows
def test_the_first_few_files_cover_every_folder_and_follow_the_seed():
    for label, index in itertools.product(range(4), range(10)):
        grey(f"d/{label}/{index}.png", 10 * label + index)
    assert {level // 10 for level in levels("d", 4)} == {0, 1, 2, 3}
    assert levels("d", 4) == levels("d", 4) != levels("d", 4, seed=1)
    assert sorted(levels("d")) == list(range(40))


@pytest.mark.parametrize("files", [1, 4])
def test_arrays_that_are_sorted_by_class_are_sampled_all_over_and_each_row_once(files):
    Path("d").mkdir()
    for index, rows in enumerate(np.split(np.arange(200.0), files)):
        np.save(f"d/{index}.npy", rows[:, None, None, None] * np.ones((1, 8, 8)))
    assert {level // 50 for level in levels("d", 12, batch=2)} == {0, 1, 2, 3}
    assert sorted(levels("d", batch=2)) == list(range(200))


def test_every_usual_suffix_is_read_and_hidden_folders_are_not():
    grey("d/a.jfif", 10, format="JPEG")
    grey("d/b.PGM", 20)
    for hidden in (".ipynb_checkpoints", "__MACOSX", "inner/.thumbnails"):
        grey(f"d/{hidden}/c.png", 99)
    assert sorted(levels("d")) == [10, 20]
    assert levels("d/.ipynb_checkpoints") == [99]


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege on Windows")
def test_linked_folders_are_read_once_and_are_part_of_the_digest():
    grey("elsewhere/a.png", 1)
    grey("d/b.png", 2)
    for name, target in (("linked", "elsewhere"), ("again", "elsewhere"), ("loop", "d"), ("up", ".")):
        Path("d", name).symlink_to(Path(target).resolve())
    before = UserData.at(Path("d")).digest
    assert sorted(levels("d")) == [1, 2]
    grey("elsewhere/a.png", 3)
    assert UserData.at(Path("d")).digest != before


def test_the_digest_follows_names_since_they_decide_the_sample_but_not_the_place():
    grey("d/cat/a.png", 1)
    first = UserData.at(Path("d")).digest
    Path("d").rename("moved")
    grey("moved/.hidden/b.png", 2)
    assert UserData.at(Path("moved")).digest == first
    Path("moved/cat").rename("moved/dog")
    assert UserData.at(Path("moved")).digest != first


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [
        ("a.tif", np.float32, 1),
        ("a.tif", np.float32, 255),
        ("a.tif", np.int32, 65535),
        ("a.tif", np.int32, 2**31 - 1),
        ("a.tif", np.uint16, 65535),
        ("a.png", np.uint16, 65535),
        ("a.pgm", np.uint16, 65535),
    ],
)
def test_deep_pixels_are_scaled_and_not_clipped(name, dtype, white):
    Image.fromarray(np.full((8, 8), 0.4 * white).astype(dtype)).save(name)
    assert levels(name) == [102]


def test_damaged_files_are_left_out_with_a_warning_unless_all_are():
    grey("d/good.png", 7)
    Image.fromarray(np.full((8, 8), -500, np.float32)).save("d/heights.tif")
    Path("d/cut.tif").write_bytes(Path("d/heights.tif").read_bytes()[:40])
    warnings = []
    assert levels("d", warn=warnings.append) == [7]
    assert sorted("heights.tif" in text for text in warnings) == [False, True]
    Path("d/good.png").unlink()
    with pytest.raises(InputError, match="cannot read the image"):
        levels("d")


@pytest.mark.windows
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_that_is_damaged_anywhere_is_read_rightly_or_named(save):
    array = np.arange(64, dtype=np.float32)
    save("good.npz", x=array)
    whole, refused = Path("good.npz").read_bytes(), 0
    for at in range(0, len(whole), 3):
        for spoiled in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x5B]) + whole[at + 1 :]):
            Path("bad.npz").write_bytes(spoiled)
            try:
                assert all(np.array_equal(found, array) for found in data_files.load_arrays(Path("bad.npz")).values())
            except InputError as error:
                refused += "'bad.npz' is damaged" in error.message
    assert refused > len(whole) // 3


def test_a_centre_crop_keeps_the_middle_and_maps_points_back():
    pixels = np.zeros((40, 80), np.uint8)
    pixels[8:32, 28:52] = 200
    Image.fromarray(pixels).save("a.png")
    image = ImageInput(GREY[0], (1, 1, 8, 8), PreprocessSettings("center_crop", scale=1, crop_fraction=0.5))
    assert image.read(Path("a.png")).min() == 200
    assert image.in_file(np.array([[0, 0], [8, 8]]), Path("a.png")).tolist() == [[30, 10], [50, 30]]
    image = ImageInput(GREY[0], (1, 1, 8, 8), PreprocessSettings("stretch_crop", crop_fraction=0.5))
    assert image.in_file(np.array([[0, 0], [8, 8]]), Path("a.png")).tolist() == [[20, 10], [60, 30]]
    with pytest.raises(InputError, match="crop_fraction cannot apply"):
        PreprocessSettings(crop_fraction=0.5)


def text_cases(inputs, path, low, high):
    profile = {tensor.name: ShapeRange((1, low), (2, high), (2, high)) for tensor in inputs}
    reader = batching.DataLoader(data_files.find(Path(path)), inputs, corner(profile, "opt"), PreprocessSettings())
    return drawn_cases(reader, [profile], SamplingPlan(8))


def write_lines(*lengths):
    lines = [json.dumps({"input_ids": [n] * n, "attention_mask": [1] * n, "text": "é"}) for n in lengths]
    Path("t.jsonl").write_text("\r\n".join(lines) + "\r\n\r\n", encoding="utf-8-sig")


def test_ragged_samples_are_padded_where_there_is_a_mask():
    write_lines(3, 5, 2)
    first, last = text_cases(TEXT, "t.jsonl", 4, 16)
    assert first.feeds["input_ids"].tolist() == [[3, 3, 3, 0, 0], [5] * 5]
    assert (last.feeds["attention_mask"].tolist(), last.fresh) == ([[1, 1, 0, 0]] * 2, 1)
    fixed = [TensorInfo(item.name, "int64", ("n", 6)) for item in TEXT]
    assert text_cases(fixed, "t.jsonl", 6, 6)[0].feeds["attention_mask"].sum(axis=1).tolist() == [3, 5]
    with pytest.raises(InputError, match="no profile allows"):
        text_cases(TEXT, "t.jsonl", 2, 4)


def test_ragged_samples_without_a_mask_are_batched_by_length():
    write_lines(3, 5, 3, 5, 7)
    found = {(case.point["input_ids"], case.fresh) for case in text_cases(TEXT[:1], "t.jsonl", 2, 16)}
    assert found == {((2, 3), 2), ((2, 5), 2), ((2, 7), 1)}


def halves(path, batch):
    return [levels(path, batch=batch, half=half) for half in ("calibration", "held_out")]


@pytest.mark.parametrize("batch", [1, 2])
def test_with_two_class_folders_each_half_has_both_classes(batch):
    for label, index in itertools.product(range(2), range(8)):
        grey(f"d/{label}/{index}.png", 100 * label + index)
    calibration, held_out = halves("d", batch)
    assert sorted(calibration + held_out) == [*range(8), *range(100, 108)]
    assert {level // 100 for level in calibration[:2]} == {level // 100 for level in held_out[:2]} == {0, 1}


@pytest.mark.parametrize(("rows", "batch"), [(16, 8), (16, 1), (256, 4)])
def test_each_half_of_an_array_has_every_class_whether_they_are_sorted_or_alternate(rows, batch):
    np.save("t.npy", np.arange(rows)[:, None, None, None] * np.ones((1, 8, 8)))
    both = halves("t.npy", batch)
    assert sorted(both[0] + both[1]) == list(range(rows))
    for half in both:
        assert {row % 2 for row in half} == {2 * row // rows for row in half} == {0, 1}


def test_a_single_sample_is_still_calibrated_on():
    grey("d/a.png", 9)
    reader = batching.DataLoader(data_files.find(Path("d")), GREY, {"x": (1, 1, 8, 8)}, PreprocessSettings(scale=1))
    assert [feeds["x"].max() for feeds in batching.calibration_batches(reader, hold_out=True)] == [9]


@pytest.mark.parametrize("text", ["", "\ufeff", "\r\n  \n"])
def test_an_empty_jsonl_is_an_input_error(text):
    Path("t.jsonl").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match="is empty"):
        text_cases(TEXT, "t.jsonl", 2, 4)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_lines_are_found_across_blocks_and_only_those_asked_for_are_parsed(encoding, monkeypatch):
    monkeypatch.setattr(json_lines, "_BLOCK_BYTES", 16)
    lines = [f'{{"text": "é", "x": [{number}, NaN]}}' for number in range(5)]
    Path("t.jsonl").write_bytes("\r\n \r\n".join([*lines, "not JSON"]).encode(encoding))
    opened = json_lines.JsonLines(Path("t.jsonl"), ["x"])
    assert (len(opened), [opened[row]["x"][0] for row in range(5)]) == (6, [0, 1, 2, 3, 4])
    with pytest.raises(InputError, match="line 11 of"):
        list(opened.stacks())


def test_all_that_pillow_decodes_is_listed_and_other_images_and_arrays_are_named():
    needs_other_programs = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
    known = Image.registered_extensions()
    assert {x for x, name in known.items() if name in set(Image.OPEN) - needs_other_programs} <= set(SUFFIXES)
    grey("d/a.avif" if ".avif" in known else "d/a.tga", 50)
    for name in ("b.HEIC", "c.pt", "notes.txt"):
        Path("d", name).write_bytes(b"other")
    warnings = []
    assert levels("d", warn=warnings.append) == [pytest.approx(50, abs=1)]
    assert len(warnings) == 1
    assert "b.HEIC' and 1 more files are left out" in warnings[0]


def test_a_prompt_is_completed_to_a_decoders_first_step():
    cache = TensorInfo("past_key_values.0.key", "float16", ("n", 3, "past", 8))
    inputs = [*TEXT, TensorInfo("position_ids", "int64", ("n", "length")), cache]
    Path("t.jsonl").write_text('{"input_ids": [7, 8, 9]}\n{"input_ids": [0, 5], "attention_mask": [0, 1]}', "utf-8")
    point = {tensor.name: (2, 1) for tensor in inputs} | {cache.name: (2, 3, 7, 8)}
    (feeds,) = (
        batch.feeds
        for batch in batching.DataLoader(
            data_files.find(Path("t.jsonl")), inputs, point, PreprocessSettings()
        ).batches()
    )
    assert feeds["attention_mask"].tolist() == [[1, 1, 1], [0, 1, 0]]
    assert feeds["position_ids"].tolist() == [[0, 1, 2], [0, 0, 0]]
    assert (feeds[cache.name].shape, feeds[cache.name].dtype) == ((2, 3, 0, 8), np.float16)
    with pytest.raises(InputError, match="line 1 of"):
        text_cases(TEXT, "t.jsonl", 2, 4)  # only a decoder's mask can be left out
