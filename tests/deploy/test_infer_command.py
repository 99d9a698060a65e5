"""`infer` answers in the terms of each task. The models are made by hand, so that the right answers are known."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from tests import scenes, support

WORDS = "[PAD] [UNK] [CLS] [SEP] good bad film zo ##e lives in new york where ? .".split()  # noqa: SIM905
TOKENS = "int64[n, t] input_ids, int64[n, t] attention_mask"
SPAN = "{min:1x4,opt:2x8,max:2x16}"
TEXT_SHAPES = f"model.profiles=[{{input_ids:{SPAN},attention_mask:{SPAN}}}]"
SUMMED = f"""
g ({TOKENS}) => (float[n, WIDTH] logits) {{
    rows = Gather(table, input_ids)
    kept = Cast<to=1>(attention_mask)
    column = Unsqueeze(kept, last)
    masked = Mul(rows, column)
    logits = ReduceSum<keepdims=0>(masked, middle)
}}"""
AXES = {"last": np.array([2]), "middle": np.array([1])}
EACH_TOKEN = f"g ({TOKENS}) => (float[n, t, WIDTH] logits) {{ logits = Gather(table, input_ids) }}"
COLOURS = """
g (float[n, 3, 8, 8] images) => (float[n, 3] scores) {
    pooled = GlobalAveragePool(images)
    flat = Flatten(pooled)
    scores = LAST(flat)
}"""


def save_json(name, content):
    Path("processor").mkdir(exist_ok=True)
    Path("processor", name).write_text(json.dumps(content), encoding="utf-8")


def save_tokenizer(labels=()):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    pieces = {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    cleaning = dict.fromkeys(("clean_text", "handle_chinese_chars", "strip_accents", "lowercase"), True)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": word, "special": True, **flags} for i, word in enumerate(WORDS[:4])],
        "normalizer": {"type": "BertNormalizer", **cleaning},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 3], "cls": ["[CLS]", 2]},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {"type": "WordPiece", "vocab": {word: i for i, word in enumerate(WORDS)}, **pieces},
    }
    save_json("tokenizer.json", tokenizer)
    save_json("config.json", {"id2label": dict(enumerate(labels))})


def table(default, **rows):
    return np.array([rows.get(word.replace("##", "_"), default) for word in WORDS], np.float32)


def text_model(text, weights, labels=()):
    save_tokenizer(labels)
    constants = AXES if text == SUMMED else {}
    support.save(Path("net.onnx"), text.replace("WIDTH", str(weights.shape[1])), table=weights, **constants)
    return "model.processor=processor", TEXT_SHAPES


def picture(name, size, colour="grey"):
    Path(name).parent.mkdir(exist_ok=True)
    Image.new("RGB", size, colour).save(name)
    return name


def constant_head(**outputs):
    """A model of 32x32 images whose outputs are these arrays, for any image that is not black."""
    declared = ", ".join(f"float[{', '.join(map(str, array.shape))}] {name}" for name, array in outputs.items())
    nodes = "\n".join(f"{name} = Mul(one, {name}_values)" for name in outputs)
    text = f"g (float[1, 3, 32, 32] x) => ({declared}) {{ top = ReduceMax<keepdims=0>(x) one = Sign(top) {nodes} }}"
    support.save(Path("net.onnx"), text, **{f"{name}_values": array for name, array in outputs.items()})


def add_metadata(**entries):
    model = onnx.load("net.onnx")
    onnx.helper.set_model_props(model, entries)
    onnx.save(model, "net.onnx")


@pytest.fixture
def export(cli, gpu_host):
    """Exports net.onnx to `ship`, and removes all that the export was made from."""

    def run(*overrides):
        cli("model.onnx=net.onnx", "stages=[build]", "export.to=ship", *overrides, env=gpu_host).ok()
        for folder in ("engines", "processor"):
            shutil.rmtree(folder, ignore_errors=True)
        Path("net.onnx").unlink()
        return support.read_json("ship/export.json")

    return run


@pytest.fixture
def infer(cli, gpu_host):
    """Returns the first answer for each sample, together with what the result says of its input."""

    def run(*inputs, location="ship"):
        results = json.loads(cli("infer", location, *inputs, "--json", env=gpu_host).ok().out)["results"]
        return [result | result["answers"][0] for result in results]

    return run


@pytest.mark.parametrize(
    "overrides",
    [
        (),
        ("casting.uint8_inputs=[images]", "model.postprocess={top_k:2,softmax:true}"),
        ("model.preprocess.frame=12x20", "model.preprocess.frame_channels=rgb"),
    ],
    ids=["floats", "pixels", "frames"],
)
def test_images_are_prepared_as_declared_and_classes_are_named(export, infer, overrides):
    support.save(Path("net.onnx"), COLOURS.replace("LAST", "Identity"))
    add_metadata(names="{0: 'blue', 1: 'green', 2: 'red'}", task="classify")
    steps = ("model.preprocess.channels=bgr", "model.preprocess.mean=[0,0.5,0]", "model.preprocess.std=0.5")
    manifest = export("batch=[2,2,2]", *steps, *overrides)
    assert manifest["class_names"] == ["blue", "green", "red"] and manifest["tasks"]["scores"] == "classes"
    for name, colour in (("my photos/a.PNG", "red"), ("my photos/b.png", "lime"), ("c.png", "blue")):
        picture(name, (30, 17), colour)
    results = infer("my photos", "c.png")
    assert [result["labels"][0]["label"] for result in results] == ["red", "green", "blue"]
    assert results[0]["labels"][0]["score"] == pytest.approx(np.exp(2) / np.exp([0, -1, 2]).sum(), abs=0.005)


def test_a_run_answers_too_and_probabilities_stay_as_they_are(cli, gpu_host):
    support.save(Path("net.onnx"), COLOURS.replace("LAST", "Sigmoid"))
    run = cli("model.onnx=net.onnx", "batch=1", "stages=[build]", env=gpu_host).ok().folder
    printed = cli("infer", run, picture("a.png", (8, 8), "red"), env=gpu_host).ok().out
    assert printed.splitlines() == ["a.png", "  0.731  class 0", "  0.500  class 1", "  0.500  class 2"]


@pytest.mark.parametrize(
    "overrides",
    [
        (),
        ("model.postprocess.nms=true",),
        ("model.preprocess.frame=64x96",),
        ("model.preprocess.frame=64x96", "model.postprocess.nms=true"),
    ],
    ids=["raw head", "suppression", "frames and a raw head", "frames and suppression"],
)
def test_boxes_are_in_the_pixels_of_the_file(export, infer, overrides):
    constant_head(head=scenes.head_of([(16, 16, 16, 8, 0.9, 2), (16.5, 16, 16, 8, 0.8, 2), (4, 12, 4, 4, 0.1, 0)]))
    add_metadata(names="['ant', 'bee', 'cat']", stride="32")
    export("model.preprocess.resize=letterbox", *overrides)
    ((cat,),) = (result["objects"] for result in infer(picture("wide.png", (320, 160))))
    assert (cat["label"], cat["score"]) == ("cat", pytest.approx(0.9, abs=0.001))
    assert cat["box"] == pytest.approx([80, 40, 240, 120], abs=6 if "frame" in str(overrides) else 0.1)


@pytest.mark.parametrize(
    ("setting", "extras", "key", "expected"),
    [
        ("task=obb", [np.pi / 2], "corners", [[200, 80], [200, 240], [120, 240], [120, 80]]),
        ("kpt_shape=[1,3]", [12, 14, 0.5], "keypoints", [[120, 140, 0.5]]),
    ],
    ids=["rotated", "pose"],
)
def test_angles_and_keypoints_are_in_the_pixels_of_the_file(export, infer, setting, extras, key, expected):
    constant_head(head=scenes.with_extras(scenes.head_of([(16, 16, 16, 8, 0.9, 2)]), extras))
    export("model.postprocess.nms=true", "model.postprocess.classes=3", f"model.postprocess.{setting}")
    ((cat,),) = (result["objects"] for result in infer(picture("square.png", (320, 320))))
    np.testing.assert_allclose(cat[key], expected, atol=0.2)


def test_the_queries_of_a_detr_become_boxes(export, infer):
    logits, boxes = np.tile(np.float32([0, 0, 6]), (1, 10, 1)), np.tile(np.float32([0.5, 0.5, 0.5, 0.2]), (1, 10, 1))
    logits[0, 3] = 0, 9, 0
    constant_head(logits=logits, pred_boxes=boxes)
    save_json("config.json", {"id2label": {0: "N/A", 1: "person"}})
    export("model.processor=processor", "verify.task=detections")
    ((person,),) = (result["objects"] for result in infer(picture("wide.png", (200, 100))))
    assert (person["label"], person["box"]) == ("person", [50, 40, 150, 60])


def test_sentences_are_classified_in_order_and_stay_text(export, infer, cli, gpu_host):
    weights = table([0, 0], good=[0, 2], bad=[2, 0])
    manifest = export(*text_model(SUMMED, weights, ["sad", "\x1b[2Jglad"]), "verify.task=classes")
    assert {"processor/tokenizer.json", "processor/config.json"} <= manifest["files"].keys()
    Path("my lines.TXT").write_bytes("\ufeffbad film\r\n\r\ngood good\r\n".encode())
    hostile = "[bold]good\x1b[31m\nfilm"
    results = infer(hostile, "my lines.TXT", "bad " * 100)
    assert [result["input"] for result in results[:3]] == [hostile, "bad film", "good good"]
    assert [result["labels"][0]["index"] for result in results[1:]] == [0, 1, 0]
    assert results[2]["labels"][0]["score"] == pytest.approx(1 / (1 + np.exp(-4)), abs=0.001)
    assert [result["truncated_to"] for result in results[2:]] == [None, "16 tokens"]
    assert cli("infer", "ship", "--", "-good", env=gpu_host).ok().out.startswith("-good\n  0.881")
    printed = cli("infer", "ship", hostile, env=gpu_host).ok().out
    assert printed.splitlines()[0] == r"[bold]good\x1b[31m\nfilm" and "\x1b" not in printed


def test_passages_are_ranked(export, infer, cli, gpu_host):
    export(*text_model(SUMMED, table([0], good=[2], bad=[-1])), "verify.task=rankings")
    texts = ("where", "bad film", "good good", "good")
    assert [(result["rank"], result["score"]) for result in infer(*texts)] == [(3, -1), (1, 4), (2, 2)]
    assert cli("infer", "ship", *texts, env=gpu_host).ok().out.startswith("where | good good\n  rank 1, score 4.000")
    cli("infer", "ship", "where").refused("a question together with a passage")


def test_entities_are_quoted_as_the_user_wrote_them(export, infer):
    tags = np.eye(4) * 9
    weights = table(tags[0], zo=tags[1], _e=tags[1], new=tags[2], york=tags[3])
    export(*text_model(EACH_TOKEN, weights, ["O", "B-PER", "B-LOC", "I-LOC"]), "verify.task=entities")
    named, none = infer("Zoë lives in NEW  York.", "good")
    listed = [(entity["label"], entity["text"], entity["start"]) for entity in named["entities"]]
    assert listed == [("PER", "Zoë", 0), ("LOC", "NEW  York", 13)] and none["entities"] == []


def test_the_answer_comes_from_the_passage_and_not_from_the_question(export, infer):
    save_tokenizer()
    text = f"""
    g ({TOKENS}) => (float[n, t] start_logits, float[n, t] end_logits) {{
        start_logits = Gather(starts, input_ids)
        end_logits = Gather(ends, input_ids)
    }}"""
    support.save(Path("net.onnx"), text, starts=table(0, new=9, where=20), ends=table(0, york=9, where=20))
    export("model.processor=processor", TEXT_SHAPES, "verify.task=spans")
    (result,) = infer("Where?", "Zoë lives in New York.")
    assert result["answer"] == {"text": "New York", "start": 13, "end": 21, "score": pytest.approx(1, abs=0.01)}


def test_an_embedding_leaves_the_padding_out(export, infer):
    weights = np.random.default_rng(0).standard_normal((len(WORDS), 16)).astype(np.float32)
    export(*text_model(EACH_TOKEN, weights), "model.postprocess.pooling=mean")
    short, _ = infer("good", "zoe lives in new york")
    np.testing.assert_allclose(short["embedding"], weights[[2, 4, 3]].mean(axis=0), atol=0.002)


def test_speech_is_transcribed(export, infer):
    soundfile, _ = pytest.importorskip("soundfile"), pytest.importorskip("soxr")
    save_json("preprocessor_config.json", {"sampling_rate": 16000, "do_normalize": False})
    save_json("vocab.json", {"<pad>": 0, "|": 1, "A": 2, "B": 3})
    save_json("tokenizer_config.json", {"pad_token": "<pad>"})
    text = """
    g (float[n, t] input_values) => (float[n, t, 4] logits) {
        column = Unsqueeze(input_values, last)
        apart = Sub(column, levels)
        distance = Abs(apart)
        logits = Neg(distance)
    }"""
    support.save(Path("net.onnx"), text, last=np.array([2]), levels=np.arange(4, dtype=np.float32) / 4)
    profile = "model.profiles=[{input_values:{min:1x1,opt:1x8,max:2x64}}]"
    export("model.processor=processor", profile, "verify.task=transcripts")
    soundfile.write("long.wav", np.array([2, 2, 0, 2, 3, 1, 1, 3]) / 4, 16000)
    soundfile.write("short.flac", np.array([3, 2]) / 4, 16000)
    assert [result["transcript"] for result in infer("long.wav", "short.flac")] == ["AAB B", "BA"]


def test_the_task_that_verification_recognised_is_exported(cli):
    cli(f"model.onnx={scenes.classifier_file(Path('net.onnx'))}", "batch=2", "precision=fp16", "export.to=ship").ok()
    assert support.read_json("ship/export.json")["tasks"] == {"scores": "classes"}


def test_other_outputs_are_described_by_their_shapes(cli, gpu_host, conv):
    run = cli(conv, "batch=[1,2,4]", "stages=[build]", env=gpu_host).ok().folder
    assert cli("infer", run, picture("a.png", (5, 9)), env=gpu_host).ok().out == "a.png\n  y: float32 1x8x8x8\n"
    Path("broken.png").write_bytes(b"not an image")
    cli("infer", run, "a.png", "broken.png", env=gpu_host).refused("cannot read the image", "broken.png")


def test_without_a_gpu_or_with_the_wrong_input_there_is_no_answer(cli, conv):
    cli(conv, "batch=1", "stages=[build]", "export.to=ship").ok()
    assert cli("infer", "ship", picture("a.png", (8, 8))).refused("cannot run an engine").out == ""
    cli("infer", "ship", "A sentence. " * 100).refused("does not exist", "images")
    Path("notes.txt").write_text("text", encoding="utf-8")
    cli("infer", "ship", "notes.txt").refused("this model takes images")
    cli("infer", ".", "a.png").refused("neither an export nor a run")
    cli("infer", "ship").refused("INPUT")
    cli("status", "ship").refused("status takes the settings", "export.to=ship")


def test_a_text_model_refuses_other_files_and_an_altered_tokenizer(cli):
    cli("model.onnx=net.onnx", *text_model(SUMMED, table([0, 1])), "stages=[build]", "export.to=ship").ok()
    assert "model.processor" not in support.read_json("ship/export.json")["config"]
    cli("infer", "ship", picture("a.png", (8, 8))).refused("this model takes text")
    cli("infer", "ship", "sentences.txt").refused("there is no file 'sentences.txt'")
    cli("infer", "ship", " ").refused("empty")
    Path("ship/processor/tokenizer.json").write_text("{}", encoding="utf-8")
    cli("infer", "ship", "good").refused("tokenizer.json' was altered")
