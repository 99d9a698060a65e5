"""python -m pipeline infer LOCATION INPUT...: print what an export or a run answers for images, text or audio."""

from __future__ import annotations

import argparse
import json
import math
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.cli.compose.arguments import ArgumentParser, existing
from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.overrides import Values
from pipeline.core.units import format_shape
from pipeline.report.text import printable

if TYPE_CHECKING:
    from pipeline.deploy.answering.deployed_model import DeployedModel
    from pipeline.runtime.generation.results import Token

FORMAT = 1
_SHOWN_VALUES = 6
_SHOWN_CHARACTERS = 200
_GENERATION_OPTIONS = (
    *("max_new_tokens", "do_sample", "temperature", "top_k", "top_p", "seed", "repetition_penalty"),
    *("chat", "language", "task"),
)
_ENDS = {
    "end_token": "the model ended its answer",
    "max_new_tokens": "stopped at the limit, which --max-new-tokens sets",
    "cache_full": "stopped because the cache is full; build with a larger generation.max_length for more",
}


def _parser() -> ArgumentParser:
    epilog = (
        "A model that answers questions or ranks passages takes the question first, and then the passages. "
        "Put -- before text that starts with a dash. The engine needs a GPU."
    )
    parser = ArgumentParser(prog="python -m pipeline infer", description=__doc__, epilog=epilog)
    parser.add_argument("location", metavar="LOCATION", help="the folder of an export or of a run")
    parser.add_argument(
        "inputs",
        metavar="INPUT",
        nargs="+",
        help="an image, a sound, a folder of them, a sentence, a file of text or an .npz",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    tokens = parser.add_argument_group("for a model that generates; the defaults are the model's own")
    tokens.add_argument("--max-new-tokens", type=int, metavar="N", help="the most tokens for each prompt")
    tokens.add_argument("--greedy", dest="do_sample", action="store_false", default=None, help="take the best token")
    tokens.add_argument("--temperature", type=float, metavar="T", help="draw tokens at this temperature")
    tokens.add_argument("--top-k", type=int, metavar="K", help="draw from the K best tokens")
    tokens.add_argument("--top-p", type=float, metavar="P", help="draw from the best tokens that have this probability")
    tokens.add_argument("--seed", type=int, metavar="N", help="repeat the draws")
    tokens.add_argument("--repetition-penalty", type=float, metavar="X", help="weaken tokens that have occurred")
    tokens.add_argument("--no-chat", dest="chat", action="store_false", default=None, help="use no chat template")
    tokens.add_argument("--language", metavar="CODE", help="Whisper's language, such as fr")
    tokens.add_argument("--task", choices=("transcribe", "translate"), help="Whisper's task")
    sound = parser.add_argument_group("for a model whose output is audio")
    sound.add_argument("--wav", metavar="FILE.wav", help="write it here; further inputs go to FILE-2.wav and so on")
    sound.add_argument("--sample-rate", type=int, metavar="HZ", help="its rate, unless the model's processor has it")
    return parser


def main(words: Sequence[str]) -> int:
    """Runs the `infer` command, and returns the exit code."""
    from pipeline.deploy.answering import deployed_model

    arguments = _parser().parse_args(words)
    location = existing(arguments.location)
    model = deployed_model.load(location)
    _check_options(arguments, model)
    if model.failed_verification:
        _warn("this engine failed verification, so its answers may differ from the model's.")
    results = (_generate if model.generates else _infer)(location, model, arguments)
    if arguments.json:
        print(json.dumps({"format": FORMAT, "model": model.name, "results": results}))
        return 0
    for result in sorted(results, key=_place_in_ranking):
        for line in _result_lines(result):
            print(_one_line(line))
    return 0


def _generation_options(arguments: argparse.Namespace) -> Values:
    return {name: value for name in _GENERATION_OPTIONS if (value := getattr(arguments, name)) is not None}


def _check_options(arguments: argparse.Namespace, model: DeployedModel) -> None:
    """Refuses an option that would have no effect on this model."""
    options = _generation_options(arguments)
    if options and not model.generates:
        flag = {"do_sample": "greedy", "chat": "no-chat"}.get(name := next(iter(options)), name.replace("_", "-"))
        raise InputError(f"'{model.name}' does not generate tokens, so --{flag} cannot apply.", "leave it out.")
    if arguments.do_sample is False and options.keys() & {"temperature", "top_k", "top_p"}:
        raise InputError("--greedy draws no tokens.", "leave it out, or --temperature, --top-k and --top-p.")
    if arguments.wav and model.generates:
        raise InputError(f"'{model.name}' generates tokens, not audio.", "leave out --wav.")
    if arguments.sample_rate is not None and not (arguments.wav and 0 < arguments.sample_rate < 2**30):
        raise InputError("--sample-rate is the rate of the file that --wav names.", "give both, as in 22050.")


def _infer(location: Path, model: DeployedModel, arguments: argparse.Namespace) -> list[Values]:
    """Returns a result for each sample, in the order of the inputs."""
    from pipeline.deploy.answering import answers, batches, samples, sounds
    from pipeline.runtime.opening import open_engine

    prepared, reader, results = samples.read(arguments.inputs, model, _warn), answers.AnswerReader(model), []
    writer = arguments.wav and sounds.SoundWriter.of(model, files.user_path(arguments.wav), arguments.sample_rate)
    # A shape seldom comes twice here, so kernels and a CUDA graph of its own would only add to the wait.
    with open_engine(location, max_graphs=0) as engine, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "suppression reached a limit")  # each answer says so for its own image
        for sample, outputs in batches.run(engine, prepared, model):
            read = reader.read(sample, outputs)
            if writer:
                read = [writer.write(outputs), *(answer for answer in read if answer["outputs"] != [writer.output])]
            results.append(sample.describe() | {"answers": read})
    answers.add_ranks(results)
    return results


def _generate(location: Path, model: DeployedModel, arguments: argparse.Namespace) -> list[Values]:
    """Returns a result for each prompt with `--json`. Otherwise it prints the text as it comes, and returns none."""
    from pipeline.deploy.answering import generating
    from pipeline.runtime.generation.options import GenerationOptions
    from pipeline.runtime.opening import open_engine

    prompts, options = generating.read_prompts(arguments.inputs, model, _warn), _generation_options(arguments)
    GenerationOptions().changed(**options)  # refuses a bad value before the engines load
    engine: Any = open_engine(location)
    with engine, warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"prompt \d+ reached the end of the cache")  # its result says so
        warnings.showwarning = lambda message, *place: _warn(str(message))
        tokens = engine.generate([prompt.content for prompt in prompts], stream=True, **options)
        if arguments.json:
            return generating.results(prompts, tokens)
        _print_as_generated([prompt.name for prompt in prompts], generating.in_order(tokens))
    return []


def _print_as_generated(names: Sequence[str], tokens: Iterator[Token]) -> None:
    count, has_text = 0, False
    for token in tokens:
        if not count:
            print(_one_line(_shortened(names[token.prompt_index])), end="\n  ")
        text = f" {int(token)}" if token.text is None else token.text
        text = text if has_text else text.lstrip(" ")
        print(printable(text).replace("\n", "\n  "), end="", flush=True)
        count, has_text = count + 1, has_text or bool(text)
        if token.stop_reason:
            print(f"\n  [{count} {'token' if count == 1 else 'tokens'}; {_ENDS[token.stop_reason]}]", flush=True)
            count, has_text = 0, False


def _shortened(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."


def _warn(message: str) -> None:
    print(_one_line(f"warning: {message}"), file=sys.stderr)


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def _place_in_ranking(result: Values) -> tuple[str, int]:
    """Orders the passages of each query from the best down. Other results keep their order."""
    return next(((result["input"], answer["rank"]) for answer in result["answers"] if "rank" in answer), ("", 0))


def _result_lines(result: Values) -> Iterator[str]:
    texts = (result[key] for key in ("input", "pair") if key in result)
    yield " | ".join(map(_shortened, texts))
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
    elif "file" in answer:
        clipped = f"; {answer['clipped']} samples beyond 1 were clipped" if answer["clipped"] else ""
        yield f"wrote {answer['file']}: {answer['seconds']:.2f} s{clipped}"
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
