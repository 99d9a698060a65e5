"""A generative model goes from its ONNX files to a verdict on what it generates."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile

from tests import decoders, processors, support

SHORT = ("generation.max_length=24", "generation.max_new_tokens=5", "generation.max_batch=2")


def write_repository(models):
    """Saves a model as a hub's repository keeps one: the graphs in onnx/, and the processor above them."""
    paths = decoders.save(Path("repository/onnx"), models)
    processors.text_processor(Path("repository"))
    rules = {"decoder_start_token_id": 1, "eos_token_id": 2, "suppress_tokens": list(range(10, decoders.VOCABULARY))}
    Path("repository/generation_config.json").write_text(json.dumps(rules), encoding="utf-8")
    return paths


def test_speech_is_transcribed_window_by_window_and_scored_against_labels(cli, gpu_host):
    paths = write_repository(decoders.whisper(mel_bins=8, frames=100))
    features = {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": 8, "chunk_length": 1}
    processors.audio_processor(Path("repository"), **features)
    Path("clips").mkdir()
    for name, seconds in (("long", 1.5), ("short", 0.5)):
        soundfile.write(f"clips/{name}.wav", np.random.default_rng(0).uniform(-1, 1, int(16000 * seconds)), 16000)
    Path("labels.csv").write_text("short.wav,the cat\nlong.wav,<b>the dog</b>\n", encoding="utf-8")
    parts = f"model.parts={{ears:{paths['encoder']},mouth:{{onnx:{paths['decoder']},precision:fp16}}}}"
    run = cli(parts, "verify.data=clips", "verify.labels=labels.csv", *SHORT, env=gpu_host).ok()
    assert {name: part["stages"]["build"]["precision"] for name, part in run.record["parts"].items()} == {
        "encoder": "native",
        "decoder": "fp16",
        "sampler": "fp32",
    }
    assert [case["label"].rpartition("'")[2] for case in run["verify"]["cases"][:3]] == [", window 1", ", window 2", ""]
    for check in (run["verify"]["graph"], run["verify"]["engine"]):
        assert check["status"] == "passed"
        assert [(text["sample"], text["label"]) for text in check["generation"]["texts"]] == [
            ("long.wav", "<b>the dog</b>"),
            ("short.wav", "the cat"),
        ]
        assert check["scores"][0]["name"] == "word accuracy"
    assert "&lt;b&gt;the dog" in (run.folder / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_one_decoder_generates_on_built_in_prompts_and_a_repeat_loads_no_graph(cli):
    arguments = (f"model.onnx={write_repository(decoders.llama(layers=1))['decoder']}", "precision=fp16", *SHORT)
    run = cli(*arguments).ok()
    assert "built-in prompts" in run.notes
    assert (run["verify"]["inputs"], run["verify"]["graph"]["status"]) == ("synthetic", "passed")
    assert "' -> '" in run.out
    script = (
        "import sys; from pipeline.cli.main import main; code = main(sys.argv[1:]);"
        "print(code, {'tensorrt_rtx', 'onnx', 'onnx_ir', 'onnxruntime'} & set(sys.modules))"
    )
    assert support.finish(support.start(["-c", script, *arguments], Path.cwd())).out.endswith("0 set()\n")


@pytest.mark.parametrize(
    ("setting", "phrase"),
    [
        ("batch=4", "generation.max_batch"),
        ("verify.task=masks", "leave out verify.task"),
        ("generation.max_length=65", "only 64 positions"),
        ("verify.data=prompts.txt", "line 2 of"),
    ],
)
def test_what_cannot_apply_is_refused_before_anything_is_built(cli, setting, phrase):
    path = write_repository(decoders.gpt2(layers=1))["decoder"]
    Path("repository/config.json").write_text('{"n_positions": 64}', encoding="utf-8")
    Path("prompts.txt").write_text("the cat\n" + "dog " * 30, encoding="utf-8")
    assert not cli(f"model.onnx={path}", *SHORT, setting).refused(phrase).record.get("parts")


def test_a_decoder_in_two_files_is_refused_with_the_file_to_give(cli):
    encoder, decoder = decoders.save(Path(), decoders.t5()).values()
    cli(f"model.parts={{encoder:{encoder},first:{decoder},later:{decoder}}}").refused("decoder_model_merged.onnx")


def test_a_tied_embedding_with_an_odd_number_of_rows_is_in_the_engine_once(cli):
    def engine_bytes(vocabulary):
        path = decoders.save(Path(str(vocabulary)), decoders.gpt2(layers=1, vocabulary=vocabulary))["decoder"]
        run = cli(f"model.onnx={path}", "precision=fp16", *SHORT).ok()
        assert run["verify"]["graph"]["status"] == "passed"
        return run.record["parts"]["decoder"]["stages"]["build"]["engine_bytes"]

    table_bytes = 2 * 40_000 * decoders.HIDDEN
    assert abs(engine_bytes(40_001) - engine_bytes(40_000)) < table_bytes / 2


def test_each_sample_counts_in_the_ranges_of_the_parts(cli):
    path = decoders.save(Path(), decoders.llama(layers=1))["decoder"]
    Path("prompts.jsonl").write_text("".join(f'{{"input_ids": [3, {last}]}}\n' for last in range(10, 17)), "utf-8")
    run = cli(f"model.onnx={path}", "precision=fp16", "verify.data=prompts.jsonl", *SHORT).ok()
    cases = run.record["parts"]["decoder"]["stages"]["verify"]["cases"]
    chunks = [case["label"] for case in cases if "prompts.jsonl" in case["label"] and "chunk" in case["label"]]
    assert [label.count("and 1 more") + 1 for label in chunks] == [2, 2, 2, 1]


def test_a_misspelt_part_is_refused_before_the_decoder_is_rewritten(cli):
    path = decoders.save(Path(), decoders.llama(layers=1))["decoder"]
    cli(f"model.parts={{decoder:{path},decodr:{{precision:fp16}}}}", *SHORT).refused("did you mean 'decoder'")
    assert not Path("engines/fixed_caches").exists()
