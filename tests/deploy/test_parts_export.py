"""One export for a model in several parts: what it holds, when it is current, and what runs it."""

import gc
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile

import pipeline
from pipeline.core import files
from tests import decoders, processors, support
from tests.deploy.test_infer import ALONE
from tests.parts import test_fallback
from tests.runtime.generation import models
from tests.sources.test_branches import ATTENDING

FIRST = "g (float[n, 8] x) => (float[n, 8] hidden) { product = MatMul(x, w) hidden = Tanh(product) }"
LAST = "g (float[n, 8] hidden) => (float[n, 5] y) { product = MatMul(hidden, w) y = Softmax(product) }"
PARTS = ("model.parts.first.onnx=first.onnx", "model.parts.last.onnx=last.onnx")
CHAIN = (*PARTS, "model.parts.last.runtime=onnxruntime", "batch=[1,2,4]", "stages=[build,verify]")
SHORT = "generation={max_length:40,max_new_tokens:3,max_batch:2,max_encoder_length:48}"
X = np.random.default_rng(0).standard_normal((3, 8), np.float32)


def save_chain(seed=0):
    support.save("first.onnx", FIRST, w=(8, 8))
    Path("last.weights").unlink(missing_ok=True)
    last = support.proto(LAST, w=(8, 5), seed=seed)
    onnx.save(last, "last.onnx", save_as_external_data=True, location="last.weights", size_threshold=0)


def chain_result():
    hidden = support.evaluate(support.ir.load("first.onnx"), x=X)["hidden"]
    return support.evaluate(support.ir.from_proto(onnx.load("last.onnx")), hidden=hidden)["y"]


def save_generator(name, **rules):
    """Saves a tiny model with its processor beside it, and returns the settings that name it."""
    paths = decoders.save(Path("model"), models.protos(name))
    files.write_json(processors.text_processor(Path("model")) / "generation_config.json", rules)
    if name == "llama":
        return f"model.onnx={paths['decoder']}", SHORT, "precision=fp32"
    return f"model.parts={{encoder:{paths['encoder']},decoder:{paths['decoder']}}}", SHORT, "precision=fp32"


def run_script(folder, **inputs):
    np.savez("in.npz", **inputs)
    support.python("-c", ALONE, f"{folder}/infer.py", "in.npz", "out.npz").ok()
    return dict(np.load("out.npz"))


def reasons(cli, *words):
    (row,) = json.loads(cli("status", *words, "--json").out)["targets"]
    return "; ".join(row["reasons"]) or row["state"]


@pytest.mark.windows
def test_a_chain_runs_from_its_moved_export_alone(cli, any_gpu):
    save_chain()
    cli(*CHAIN, "export.to=ship").ok()
    expected, manifest = chain_result(), support.read_json("ship/export.json")
    assert (manifest["format"], manifest["verified"]["status"]) == (2, "passed")
    assert set(manifest["files"]) == {
        "infer.py",
        "parts/first/engine.plan",
        "parts/last/model.onnx",
        "parts/last/last.weights",
    }
    assert "onnxruntime" in manifest["runs_on"]["packages"]
    assert len(list(Path("ship/cache").rglob("*.cache"))) == (manifest["runs_on"]["backend"] == "tensorrt_rtx")
    for name in ("ship", "engines", "last.onnx", "last.weights"):
        Path(name).rename(f"moved {name}")
    with pipeline.open_engine("moved ship") as chain:
        np.testing.assert_allclose(chain(X)["y"], expected, atol=2e-3)
    np.testing.assert_allclose(run_script("moved ship", x=X)["y"], expected, atol=2e-3)
    assert support.python("-c", ALONE, "moved ship/infer.py").ok().out == "y float32 (2, 5)\n"
    Path("moved ship/parts/last/last.weights").write_bytes(bytes(160))
    with pytest.raises(pipeline.InputError, match=r"last\.weights' was altered"):
        pipeline.open_engine("moved ship")


def test_a_chain_is_current_until_any_part_changes(cli):
    save_chain()
    words = (*CHAIN, "export.to=ship")
    cli(*words, "export.format=triton").refused("loads one engine", "use the plain format")
    assert not Path("engines/plans").exists()
    first = cli(*words).ok()
    assert "the exported model is unverified" in first.notes
    assert cli(*words).ok().record["export"]["was"] == "current"
    Path("first.onnx").rename("renamed.onnx")
    words += ("model.parts.first.onnx=renamed.onnx",)
    assert reasons(cli, *words, "model.parts.first.benchmark.iterations=3") == "current"
    assert reasons(cli, *words, "model.parts.first.precision=fp16") == "model.parts.first.precision null -> fp16"
    assert "model.parts.last.runtime" in reasons(cli, *words, "model.parts.last.runtime=tensorrt")
    cli("export", first.folder, "--to", "by hand").ok()
    assert support.read_json("by hand/export.json")["files"] == support.read_json("ship/export.json")["files"]
    unproven = first.record
    unproven["stages"]["verify"]["lacks_evidence"] = "it saw only one class"
    files.write_json(Path("unproven/run.json"), unproven)
    cli("export", "unproven", "--to", "late").refused("is not exported, because it saw only one class", code=4)
    cli("status", *words, "model.parts.last.onnx=none.onnx").refused("check model.parts.last.onnx")
    save_chain(seed=1)
    assert reasons(cli, *words) == "weights or graph changed (model.parts.last.onnx)"
    cli("export", first.folder, "--to", "late").refused("since they were verified as part 'last'")
    assert not Path("late").exists()
    cli(*words).ok()
    assert Path("ship/parts/last/last.weights").read_bytes() == Path("last.weights").read_bytes()


@pytest.mark.slow
def test_a_whole_that_failed_is_not_exported_by_a_later_run_that_checks_nothing(cli):
    support.save("first.onnx", "g (float[n, 64] x) => (float[n, 64] t) <float k = {500}> { t = Add(x, k) }")
    support.save("last.onnx", "g (float[n, 64] t) => (float[n, 64] y) <float k = {500}> { y = Sub(t, k) }")
    words = (*PARTS, "model.parts.last.runtime=onnxruntime", "precision=fp16", "verify.repair=suggest")
    failed = cli(*words, "export.to=ship").refused("No part fails alone", code=4)
    cli("export", failed.folder, "--to", "ship").refused("this model failed verification", code=4)
    cli(*words, "stages=[build]", "export.to=ship").refused("its latest verdict in the store", code=4)
    assert not Path("ship").exists()


@pytest.mark.slow
def test_the_script_takes_branches_and_leaves_an_engine_whose_profile_is_exceeded(cli, any_gpu):
    model = test_fallback.model_of(ATTENDING), "shapes={dims:{tokens:[1,1,4],past:[0,3,6]}}"
    cli(*model, "stages=[build]", "export.to=branches").ok()
    for cached in (False, True):
        feeds = {"x": X[None, :2, :4], "cache": X[None, :, 4:], "cached": np.array([cached])}
        expected = test_fallback.on_onnxruntime(**feeds)
        np.testing.assert_allclose(run_script("branches", **feeds)["y"], expected, atol=5e-3)
    model = test_fallback.model_of(test_fallback.SELECTING, **test_fallback.SQUARE), "batch=[1,64,256]"
    cli(*model, "stages=[build]", test_fallback.FALLBACK, "lowering.headroom=1", "export.to=rows").ok()
    kept = onnx.numpy_helper.to_array(onnx.load("m.onnx").graph.initializer[-2])[:, 0]
    for count in (3, 256):
        x = np.float32([kept] * count + [-kept] * (256 - count))
        np.testing.assert_allclose(run_script("rows", x=x)["y"], test_fallback.on_onnxruntime(x=x), atol=5e-3)


@pytest.mark.slow
def test_an_exported_chain_is_verified_on_its_target_with_nothing_built(cli, double):
    save_chain()
    built = cli(*CHAIN, "model.parts.first.precision=fp16", "export.to=ship", env=double()).ok()
    on_target = (*PARTS, "engine=ship", "engines_dir=target")
    assert cli(*on_target).ok()["verify"]["status"] == "skipped"
    cli(*on_target, env=double(gain=1.5)).refused("does not match", code=4)
    assert support.read_json("ship/export.json")["verified"]["status"] == "failed"
    run = cli(*on_target, "tune=true", env=double()).ok()
    assert run.record["status"] == "passed"
    verified = support.read_json("ship/export.json")["verified"]
    assert (verified["status"], verified["later"]["tolerance"]) == ("passed", built["verify"]["tolerance"])
    assert list(run["benchmark"]["parts_ms"]) == ["first", "last"] and not Path("target/plans").exists()
    cli("export", run.folder, "--to", "again").refused("copy that folder")
    save_chain(seed=1)
    cli(*on_target).refused("was made from another model")


@pytest.mark.slow
def test_a_voice_is_verified_on_its_target_although_fp16_changes_its_length(cli, any_gpu):
    model, shapes = test_fallback.voice(), "shapes={x:{min:1x1x64,opt:1x64x64,max:1x3000x64}}"
    cli(model, shapes, "precision=fp16", test_fallback.FALLBACK, "stages=[build]", "export.to=ship").ok()
    cli(model, "engine=ship", "engines_dir=target", "stages=[verify]").ok()
    assert support.read_json("ship/export.json")["verified"]["status"] == "passed"


@pytest.mark.slow
def test_a_bundle_of_one_model_has_all_its_parts_and_spares_another_host_every_build(cli, conv):
    save_chain()
    words = (*PARTS, "model.name=reader", "model.parts.first.precision=fp16", "stages=[build]")
    cli(*words).ok()
    cli(conv, "stages=[build]").ok()
    assert "first of reader" in cli("cache", "list").ok().out
    assert "engines: 2," in cli("cache", "export", "reader.zip", "--model", "reader").ok().out
    cli("cache", "import", "reader.zip", "engines_dir=other").ok()
    assert cli(*words, "engines_dir=other").ok()["build"]["reused"]
    cli("cache", "prune", "--max-size", "1B", "engines_dir=other").ok()
    assert not [path for path in Path("other").rglob("*") if path.is_file()]


@pytest.mark.slow
def test_each_job_of_a_sweep_is_exported(cli):
    save_chain()
    sweep = cli("-m", *CHAIN, "precision=fp32,fp16", "export.to=dist/${precision}").ok()
    cli("export", sweep.folder, "--to", "later").ok()
    for exports in ("dist", "later"):
        manifests = map(support.read_json, Path(exports).glob("*/export.json"))
        assert sorted(manifest["parts"]["first"]["settings"]["precision"] for manifest in manifests) == ["fp16", "fp32"]


def test_infer_answers_for_a_chain_and_writes_its_output_as_audio(cli, driver_double):
    save_chain()
    run = cli(*CHAIN, "verify.task=classes", "export.to=ship").ok()
    np.savez("one.npz", x=X[:1])
    np.save("three.npy", X)
    expected = chain_result()[0]
    for location in ("ship", run.folder):
        one, three = json.loads(cli("infer", location, "one.npz", "three.npy", "--json").ok().out)["results"]
        assert [label["index"] for label in one["answers"][0]["labels"]] == np.argsort(-expected).tolist()
        assert three["answers"][0]["shape"] == [3, 5]
    assert "wrote out-2.wav" in cli("infer", "ship", "one.npz", "one.npz", "--wav=out.wav", "--sample-rate=8000").out
    waveform, rate = soundfile.read("out.wav")
    assert rate == 8000 and waveform == pytest.approx(expected, abs=2e-3)
    np.savez("other.npz", a=X, b=X)
    cli("infer", "ship", "other.npz").refused("holds a, b, and the model takes x")
    cli("infer", "ship", "one.npz", "--wav=out.wav").refused("add --sample-rate")
    cli("infer", "ship", "three.npy", "--wav=out.wav", "--sample-rate=8000").refused("3x5, which is not one waveform")
    cli("infer", "ship", "one.npz", "--top-k=3").refused("does not generate tokens, so --top-k")
    gc.collect()


@pytest.mark.slow
def test_infer_transcribes_every_window_of_a_recording(cli, any_gpu):
    paths = decoders.save(Path("model"), decoders.whisper(mel_bins=8, frames=100))
    rules = {"decoder_start_token_id": 1, "suppress_tokens": [*range(4), *range(10, decoders.VOCABULARY)]}
    files.write_json(processors.text_processor(Path("model")) / "generation_config.json", rules)
    features = {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": 8, "chunk_length": 1}
    processors.audio_processor(Path("model"), **features)
    parts = f"model.parts={{encoder:{paths['encoder']},decoder:{paths['decoder']}}}"
    cli(parts, SHORT, "stages=[build]", "export.to=ship").ok()
    Path("clips").mkdir()
    for name, seconds in (("long", 1.5), ("short", 0.5)):
        soundfile.write(f"clips/{name}.wav", np.random.default_rng(0).uniform(-1, 1, int(16000 * seconds)), 16000)
    results = json.loads(cli("infer", "ship", "clips", "--max-new-tokens=3", "--json").ok().out)["results"]
    assert [(Path(result["input"]).name, len(result["answers"][0]["tokens"])) for result in results] == [
        ("long.wav", 6),
        ("short.wav", 3),
    ]
    cli("infer", "ship", "a sentence").refused("give files or folders of WAV or FLAC audio")


def test_a_decoder_generates_from_its_export_alone(cli, any_gpu):
    free = models.greedy("llama", [5, 6, 7], 1)
    words = (*save_generator("llama", begin_suppress_tokens=free), "stages=[build]", "export.to=ship")
    cli(*words).ok()
    assert reasons(cli, *words) == "current"
    assert "generation.max_batch 2 -> 1" in reasons(cli, *words, "generation.max_batch=1")
    cli(words[0], "engine=ship", "stages=[verify]").ok()
    assert support.read_json("ship/export.json")["verified"]["engine"]["generation"]["word_error_rate"] == 0
    files.write_json(Path("model/generation_config.json"), {})
    assert reasons(cli, *words) == "the processor beside the decoder changed"
    shutil.rmtree("model")
    Path("engines").rename("gone")
    with pipeline.open_engine("ship") as model:
        assert model.generate([5, 6, 7], 4, begin_suppress_tokens=[]) == [models.greedy("llama", [5, 6, 7], 4)]
        (tokens,) = model.generate([5, 6, 7], 6)
    assert tokens[:1] != free and tokens.text is not None
    assert run_script("ship", input_ids=[5, 6, 7], max_new_tokens=6)["tokens"].tolist() == tokens

    Path("prompts.txt").write_text("the cat\n" + "dog " * 37, encoding="utf-8")
    words = ("infer", "ship", "prompts.txt", "the dog", "--max-new-tokens=4", "--temperature=2", "--seed=1")
    answers = [result["answers"][0] for result in json.loads(cli(*words, "--json").ok().out)["results"]]
    assert [answer["stop_reason"] for answer in answers] == ["max_new_tokens", "cache_full", "max_new_tokens"]
    lines = cli(*words).ok().out.splitlines()
    assert [line.strip() for line in lines[1::3]] == [answer["text"].strip() for answer in answers]
    assert lines[6] == "the dog" and "the cache is full" in lines[5]
    cli("infer", "ship", "dog " * 40).refused("generation.max_length")
    cli("infer", "ship", "the cat", "--top-p=2").refused("top_p")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t5", "whisper"])
def test_the_script_generates_after_an_encoder_as_the_package_does(cli, any_gpu, name):
    rules = {"decoder_start_token_id": 1, "forced_bos_token_id": 9, "suppress_tokens": list(range(20, 40))}
    inputs = {"input_ids": [[5, 6, 7]]}
    if name == "whisper":
        rules = {"decoder_start_token_id": 1, "no_timestamps_token_id": 2, "lang_to_id": {"<|en|>": 3, "<|fr|>": 4}}
        inputs = {"input_features": models.FEATURES[:1]}
    cli(*save_generator(name, **rules), "stages=[build]", "export.to=ship").ok()
    with pipeline.open_engine("ship") as model:
        (tokens,) = model.generate(inputs, 6)
    assert run_script("ship", **inputs, max_new_tokens=6)["tokens"].tolist() == tokens
    assert support.python("-c", ALONE, "ship/infer.py").ok().out.startswith("tokens int64 (8,) [")
