"""python -m pipeline infer LOCATION INPUT...: print what an export or a run answers for images, text or audio."""

from __future__ import annotations

import json
import math
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from pipeline.cli.compose.arguments import ArgumentParser, existing
from pipeline.core.overrides import Values
from pipeline.core.units import format_shape
from pipeline.report.text import printable

FORMAT = 1
_SHOWN_VALUES = 6
_SHOWN_CHARACTERS = 200


def _parser() -> ArgumentParser:
    epilog = (
        "A model that answers questions or ranks passages takes the question first, and then the passages. "
        "Put -- before text that starts with a dash. The engine needs a GPU."
    )
    parser = ArgumentParser(prog="python -m pipeline infer", description=__doc__, epilog=epilog)
    parser.add_argument("location", metavar="LOCATION", help="the folder of an export or of a run")
    parser.add_argument(
        "inputs", metavar="INPUT", nargs="+", help="an image, a sound, a folder of them, a sentence or a file of text"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    return parser


def main(words: Sequence[str]) -> int:
    """Runs the `infer` command, and returns the exit code."""
    arguments = _parser().parse_args(words)
    name, results = _infer(existing(arguments.location), arguments.inputs)
    if arguments.json:
        print(json.dumps({"format": FORMAT, "model": name, "results": results}))
        return 0
    for result in sorted(results, key=_place_in_ranking):
        for line in _result_lines(result):
            print(_one_line(line))
    return 0


def _infer(location: Path, inputs: Sequence[str]) -> tuple[str, list[Values]]:
    """Returns the model's name, and a result for each sample in the order of the inputs."""
    from pipeline.deploy.answering import answers, batches, deployed_model, samples
    from pipeline.runtime.opening import open_engine

    model = deployed_model.load(location)
    prepared, reader = samples.read(inputs, model, _warn), answers.AnswerReader(model)
    if model.failed_verification:
        _warn("this engine failed verification, so its answers may differ from the model's.")
    # A shape seldom comes twice here, so kernels and a CUDA graph of its own would only add to the wait.
    with open_engine(location, max_graphs=0) as engine, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "suppression reached a limit")  # each answer says so for its own image
        results = [
            sample.describe() | {"answers": reader.read(sample, outputs)}
            for sample, outputs in batches.run(engine, prepared, model)
        ]
    answers.add_ranks(results)
    return model.name, results


def _warn(message: str) -> None:
    print(_one_line(f"warning: {message}"), file=sys.stderr)


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def _place_in_ranking(result: Values) -> tuple[str, int]:
    """Orders the passages of each query from the best down. Other results keep their order."""
    return next(((result["input"], answer["rank"]) for answer in result["answers"] if "rank" in answer), ("", 0))


def _result_lines(result: Values) -> Iterator[str]:
    texts = (result[key] for key in ("input", "pair") if key in result)
    yield " | ".join(text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..." for text in texts)
    if result["truncated_to"]:
        yield f"  note: only {result['truncated_to']} of this were read, which is the most that the engine takes"
    for answer in result["answers"]:
        yield from (f"  {line}" for line in _answer_lines(answer))


def _answer_lines(answer: Values) -> Iterator[str]:
    if "labels" in answer:
        yield from (_scored(label, label["label"]) for label in answer["labels"])
    elif "objects" in answer:
        boxes = ((entry, ", ".join(f"{edge:.0f}" for edge in entry["box"])) for entry in answer["objects"])
        yield from [_scored(entry, f"{entry['label']}  [{box}]") for entry, box in boxes] or ["no objects"]
        if answer["limited"]:
            yield f"note: {answer['limited']}"
    elif "entities" in answer:
        lines = [_scored(entity, f"{entity['label']}  {entity['text']}") for entity in answer["entities"]]
        yield from lines or ["no entities"]
    elif "answer" in answer:
        yield _scored(answer["answer"], answer["answer"]["text"])
    elif "transcript" in answer:
        yield answer["transcript"] or "no speech"
    elif "rank" in answer:
        yield f"rank {answer['rank']}, score {answer['score']:.3f}"
    elif "embedding" in answer:
        vector = answer["embedding"]
        values = " ".join(f"{value:.4f}" for value in vector[:_SHOWN_VALUES])
        more = " ..." if vector[_SHOWN_VALUES:] else ""
        yield f"{answer['outputs'][0]}: {len(vector)} values of norm {math.hypot(*vector):.3f}: {values}{more}"
    else:
        yield f"{answer['outputs'][0]}: {answer['dtype']} {format_shape(answer['shape'])}"


def _scored(entry: Values, text: str) -> str:
    return text if entry["score"] is None else f"{entry['score']:.3f}  {text}"
