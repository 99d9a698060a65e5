"""Takes trained generative checkpoints from their name to an export, and compares their texts with transformers'.

python -m benchmarks.generated_text [--models NAME...]

Both sides are greedy, and transformers runs in fp32 on inputs that it prepares itself. With no GPU, the graphs that
TensorRT was given generate in place of the engines. The speech needs espeak-ng.
"""

from __future__ import annotations

import argparse
import importlib
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pipeline
from benchmarks.checkpoints import SENTENCES, write_data
from pipeline.config.generation import GenerationSettings
from pipeline.core import files
from pipeline.core.overrides import Values, override
from pipeline.core.units import MIB

_TRANSLATIONS = tuple(f"translate English to German: {sentence}" for sentence in SENTENCES)
_QUESTIONS = tuple(f"Put this in other words: {sentence}" for sentence in SENTENCES)
# Each repository has its prompts, or None if it takes speech.
CASES = {
    "whisper": ("openai/whisper-tiny", None),
    "t5": ("google-t5/t5-small", _TRANSLATIONS),
    "flan-t5": ("google/flan-t5-small", _TRANSLATIONS),
    "distilgpt2": ("distilbert/distilgpt2", SENTENCES),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", _QUESTIONS),
}
_GREEDY = {"do_sample": False, "num_beams": 1, "max_new_tokens": GenerationSettings.max_new_tokens}


def library_transcripts(repository: str, folder: Path) -> Iterator[str]:
    """Yields what transformers hears in each recording."""
    transformers = importlib.import_module("transformers")
    processor = transformers.AutoProcessor.from_pretrained(repository)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(repository, dtype="float32")
    for path in sorted(folder.iterdir()):
        sound, rate = importlib.import_module("soundfile").read(path, dtype="float32")
        sound = importlib.import_module("soxr").resample(sound, rate, 16000)
        tokens = model.generate(**processor(sound, sampling_rate=16000, return_tensors="pt"), **_GREEDY)
        yield processor.decode(tokens[0], skip_special_tokens=True)


def library_answers(repository: str, prompts: tuple[str, ...]) -> Iterator[str]:
    """Yields what transformers writes after each prompt."""
    transformers = importlib.import_module("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    has_encoder = transformers.AutoConfig.from_pretrained(repository).is_encoder_decoder
    loader = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    model = loader.from_pretrained(repository, dtype="float32")
    for prompt in prompts:
        inputs: Any = tokenizer(prompt, return_tensors="pt")
        if tokenizer.chat_template:
            turns = [{"role": "user", "content": prompt}]
            inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**inputs, **_GREEDY)[0, 0 if has_encoder else inputs["input_ids"].shape[1] :]
        yield tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def measure(name: str, precision: str, out: Path, export: Path) -> Values:
    """Runs one checkpoint with no setting but the precision, the data and where to export."""
    (repository, prompts), started = CASES[name], time.perf_counter()
    data = out / name / "prompts.txt" if prompts else write_data("speech", out)
    if prompts:
        files.write_text(data, "\n".join(prompts))
    places = {"verify.data": data, "export.to": export, "engines_dir": out / "engines"}
    overrides = (override(key, str(path.absolute())) for key, path in places.items())
    run = pipeline.run(
        f"model.checkpoint=hf://{repository}", f"precision={precision}", *overrides, folder=out / name / "run"
    )
    row = {"model": name, "status": run.status, "seconds": round(time.perf_counter() - started)}
    if run.exit_code:
        return row | {"error": run.record["error"]}
    check = run.record["stages"]["verify"]["engine" if run.status == "passed" else "graph"]["generation"]
    ours = {text["sample"]: text["generated"].strip() for text in check["texts"]}
    samples = prompts or [path.name for path in sorted(data.iterdir())]
    theirs = library_answers(repository, prompts) if prompts else library_transcripts(repository, data)
    pairs = [(ours[sample], text.strip()) for sample, text in zip(samples, theirs, strict=True)]
    differing = [pair for pair in pairs if pair[0] != pair[1]]
    return row | {
        "same_texts": f"{len(pairs) - len(differing)} of {len(pairs)}",
        "same_steps": f"{check['same_tokens']} of {check['steps']}, and {check['near_ties']} near ties",
        "engine_mib": round(run.record["stages"]["build"]["engine_bytes"] / MIB),
        "differing": differing,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--precision", default="fp16")
    parser.add_argument("--out", type=Path, default=Path("outputs") / "benchmark-generated-text")
    arguments = parser.parse_args()
    for model_name in arguments.models:
        with files.scratch_folder() as scratch:  # with an export that is current, the run would do nothing
            print(json.dumps(measure(model_name, arguments.precision, arguments.out, scratch / "export")), flush=True)
