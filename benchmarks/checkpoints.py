"""Takes trained checkpoints from their name to an export, and compares the answers with their own library's.

python -m benchmarks.checkpoints [--models NAME...]

Each side prepares the inputs in its own way, so a wrong tokenizer, resize or pooling shows. With no GPU, the graph that
TensorRT was given answers in place of the engine, on onnxruntime. The speech needs espeak-ng.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import json
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import pipeline
from pipeline.core import files
from pipeline.core.overrides import Values, override
from pipeline.deploy.answering import answers, batches, deployed_model, samples
from pipeline.graph.execution import cpu

SENTENCES = (
    "Angela Merkel met the board of Siemens in Munich on Tuesday.",
    "The film is slow, loud and far too long.",
    "What a lovely surprise this little restaurant turned out to be!",
    "Marie Curie left Warsaw for Paris, where she studied at the Sorbonne.",
    "The battery died after two days, and nobody at Samsung would answer my letters.",
    "Rain is expected across Scotland and northern England by the evening.",
    "I would happily read it again.",
    "The United Nations opened a new office in Nairobi, which Amina Mohammed visited last spring.",
)
_PAIRS = (
    ("Whom did Merkel meet?", SENTENCES[0]),
    ("Where did Curie study?", SENTENCES[3]),
    ("When did the battery die?", SENTENCES[4]),
    ("When is rain expected?", SENTENCES[5]),
    ("Where is the new office?", SENTENCES[7]),
    ("Where is the new office?", SENTENCES[1]),
)
_PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket", "stereo_motorcycle")
_SURE = 0.9  # a detection's score
_LEAST_COSINE = 0.99


@dataclass(frozen=True)
class Case:
    """Names a checkpoint, the data that it takes, and the kind of its answers."""

    repository: str
    data: str
    answer: str


CASES = {
    "minilm": Case("sentence-transformers/all-MiniLM-L6-v2", "sentences.txt", "embedding"),
    "e5": Case("intfloat/e5-small-v2", "sentences.txt", "embedding"),
    "ms-marco": Case("cross-encoder/ms-marco-MiniLM-L6-v2", "pairs.jsonl", "score"),
    "sst-2": Case("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "sentences.txt", "labels"),
    "squad": Case("distilbert/distilbert-base-cased-distilled-squad", "pairs.jsonl", "answer"),
    "ner": Case("dslim/bert-base-NER", "sentences.txt", "entities"),
    "resnet18": Case("timm/resnet18.a1_in1k", "photographs", "labels"),
    "vit": Case("google/vit-base-patch16-224", "photographs", "labels"),
    "dinov2": Case("facebook/dinov2-small", "photographs", "embedding"),
    "detr": Case("facebook/detr-resnet-50", "photographs", "objects"),
    "wav2vec2": Case("facebook/wav2vec2-base-960h", "speech", "transcript"),
}


def write_data(name: str, folder: Path) -> Path:
    """Writes the sentences, the pairs, scikit-image's photographs or synthesized speech, and returns their path."""
    path = folder / name
    if name == "sentences.txt":
        files.write_text(path, "\n".join(SENTENCES))
    elif name == "pairs.jsonl":
        files.write_text(path, "\n".join(json.dumps({"text": text, "text_pair": pair}) for text, pair in _PAIRS))
    elif name == "photographs":
        path.mkdir(parents=True, exist_ok=True)
        for photograph in _PHOTOGRAPHS:
            pixels = getattr(importlib.import_module("skimage.data"), photograph)()
            Image.fromarray(pixels[0] if isinstance(pixels, tuple) else pixels).save(path / f"{photograph}.png")
    else:
        path.mkdir(parents=True, exist_ok=True)
        for index, sentence in enumerate(SENTENCES[:4]):
            subprocess.run(["espeak-ng", "-s", "140", "-w", str(path / f"{index}.wav"), sentence], check=True)
    return path


def our_answers(run: pipeline.Run, export: Path, data: Path, kind: str) -> list[Any]:
    """Returns the export's answers, as the `infer` command reads them."""
    model = deployed_model.load(export)
    reader, stages = answers.AnswerReader(model), run.record["stages"]
    with contextlib.ExitStack() as stack:
        engine: Callable[..., Any] = stack.enter_context(
            pipeline.open_engine(export) if run.status == "passed" else cpu.open_file(Path(stages["build"]["onnx"]))
        )
        results = [reader.read(*pair) for pair in batches.run(engine, samples.read([str(data)], model, print), model)]
    return [_comparable(next(answer[kind] for answer in result if kind in answer), kind) for result in results]


def _comparable(answer: Any, kind: str) -> Any:
    if kind == "labels":
        return answer[0]["index"]
    if kind == "answer":
        return answer["text"]
    if kind == "entities":
        return [(entity["label"], entity["text"]) for entity in answer]
    if kind == "objects":
        return sorted(found["label"] for found in answer if found["score"] > _SURE)
    return answer


def library_answers(case: Case, data: Path) -> Iterator[Any]:
    """Yields the answers of the checkpoint's own library, in fp32."""
    transformers = importlib.import_module("transformers")
    paths = sorted(data.iterdir()) if data.is_dir() else []
    inputs: Sequence[Any] = [Image.open(path) for path in paths] if case.data == "photographs" else SENTENCES
    if case.repository.startswith("timm/"):
        timm = importlib.import_module("timm")
        model = timm.create_model(f"hf-hub:{case.repository}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        yield from (int(model(transform(image)[None]).argmax()) for image in inputs)
    elif case.answer == "embedding" and paths:
        extract = transformers.pipeline("image-feature-extraction", case.repository, device="cpu")
        yield from (extract(image, pool=True)[0] for image in inputs)
    elif case.answer == "embedding":
        yield from importlib.import_module("sentence_transformers").SentenceTransformer(case.repository).encode(inputs)
    elif case.data == "pairs.jsonl":
        yield from _pair_answers(transformers, case)
    elif case.answer == "labels":
        task = "image-classification" if paths else "text-classification"
        classify = transformers.pipeline(task, case.repository, device="cpu")
        names = classify.model.config.id2label
        best = (classify(sample)[0]["label"] for sample in inputs)
        yield from (next(index for index, name in names.items() if name == label) for label in best)
    elif case.answer == "entities":
        tag = transformers.pipeline("token-classification", case.repository, aggregation_strategy="first", device="cpu")
        yield from ([(e["entity_group"], text[e["start"] : e["end"]]) for e in tag(text)] for text in inputs)
    elif case.answer == "objects":
        detect = transformers.pipeline("object-detection", case.repository, device="cpu")
        yield from (sorted(found["label"] for found in detect(image, threshold=_SURE)) for image in inputs)
    else:
        transcribe = transformers.pipeline("automatic-speech-recognition", case.repository, device="cpu")
        for path in paths:
            sound, rate = importlib.import_module("soundfile").read(path, dtype="float32")
            yield transcribe(importlib.import_module("soxr").resample(sound, rate, 16000))["text"]


def _pair_answers(transformers: Any, case: Case) -> Iterator[Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(case.repository)
    head = "QuestionAnswering" if case.answer == "answer" else "SequenceClassification"
    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(case.repository)
    for question, passage in _PAIRS:
        tokens = tokenizer(question, passage, return_tensors="pt")
        outputs = model(**tokens)
        if case.answer == "score":
            yield outputs.logits.item()
            continue
        starts, ends = (logits[0].detach().numpy() for logits in (outputs.start_logits, outputs.end_logits))
        places = [place for place, part in enumerate(tokens.sequence_ids()) if part == 1]
        spans = [(start, end) for start in places for end in places if start <= end]
        start, end = max(spans, key=lambda span: starts[span[0]] + ends[span[1]])
        yield passage[tokens.token_to_chars(start).start : tokens.token_to_chars(end).end]


def agree(ours: Any, theirs: Any, kind: str) -> bool:
    """Tells whether two answers are the same: vectors by their cosine, scores to 0.05, and the rest exactly."""
    if kind == "embedding":
        return bool(np.dot(ours, theirs) >= _LEAST_COSINE * np.linalg.norm(ours) * np.linalg.norm(theirs))
    return bool(abs(ours - theirs) <= 0.05 if kind == "score" else ours == theirs)


def measure(name: str, out: Path, export: Path) -> Values:
    """Runs one checkpoint with no setting but the precision, the data and where to export."""
    case, started = CASES[name], time.perf_counter()
    data = write_data(case.data, out)
    places = {"verify.data": data, "export.to": export, "engines_dir": out / "engines"}
    overrides = (override(key, str(path.absolute())) for key, path in places.items())
    run = pipeline.run(
        f"model.checkpoint=hf://{case.repository}", "precision=fp16", *overrides, folder=out / name / "run"
    )
    row = {"model": name, "status": run.status, "seconds": round(time.perf_counter() - started)}
    if run.exit_code:
        return row | {"error": run.record["error"]}
    pairs = list(zip(our_answers(run, export, data, case.answer), library_answers(case, data), strict=True))
    differing = [str(pair)[:200] for pair in pairs if not agree(*pair, case.answer)]
    return row | {"same_answers": f"{len(pairs) - len(differing)} of {len(pairs)}", "differing": differing}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--out", type=Path, default=Path("outputs") / "benchmark-checkpoints")
    arguments = parser.parse_args()
    for model_name in arguments.models:
        with files.scratch_folder() as scratch:  # with an export that is current, the run would do nothing
            print(json.dumps(measure(model_name, arguments.out, scratch / "export")), flush=True)
