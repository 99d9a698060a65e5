"""Token ids to sentence vectors in MiniLM's shape, beside transformers in fp16. python -m benchmarks.text"""

from __future__ import annotations

import argparse
import functools
import importlib
import multiprocessing
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import pipeline
from benchmarks import harness
from benchmarks.harness import Row, interleave
from pipeline.core.overrides import override

Feeds = dict[str, np.ndarray]
Encoder = Callable[[Feeds], np.ndarray]
_INPUTS = ("input_ids", "attention_mask")
_VOCABULARY = 30522
_LONGEST = 128
# The longest sentence of each batch, by the size of the batch. Timed lengths are even, and new ones odd.
_SEEN_LENGTHS = {1: range(6, 54, 2), 64: (48, 64, 96)}
_NEW_LENGTHS = {1: range(7, 55, 2), 64: (49, 65, 81)}
_LEAST_COSINE = 0.999


def minilm() -> Any:
    """Returns a model with the sizes of all-MiniLM-L6-v2, and the same random weights on each call."""
    import torch

    transformers = importlib.import_module("transformers")
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=_VOCABULARY, hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    return transformers.BertModel(config, add_pooling_layer=False).eval()


def sentences(count: int, longest: int) -> Feeds:
    """Returns a batch of sentences of mixed length, padded to the longest."""
    rng = np.random.default_rng([count, longest])
    lengths = np.append(rng.integers(4, longest + 1, count - 1), longest)
    mask = (np.arange(longest) < lengths[:, None]).astype(np.int64)
    return {"input_ids": rng.integers(1000, _VOCABULARY, mask.shape) * mask, "attention_mask": mask}


def build(scratch: Path, out: Path) -> Path:
    """Exports the model, builds an fp16 engine that pools its output, and returns the run's folder."""
    import torch

    axes = {0: torch.export.Dim("batch", max=64), 1: torch.export.Dim("tokens", max=_LONGEST)}
    torch.onnx.export(
        minilm(),
        (),
        scratch / "minilm.onnx",
        kwargs={name: torch.from_numpy(array) for name, array in sentences(2, 16).items()},
        dynamic_shapes=dict.fromkeys(_INPUTS, axes),
        output_names=["last_hidden_state"],
        dynamo=True,
        verbose=False,
    )
    span = {"min": "1x1", "opt": "16x32", "max": f"64x{_LONGEST}"}
    run = pipeline.run(
        override("model.onnx", str(scratch / "minilm.onnx")),
        override("engines_dir", str(scratch / "engines")),
        override("model.profiles", [dict.fromkeys(_INPUTS, span)]),
        "model.postprocess={pooling:mean,normalize:true}",
        "precision=fp16",
        "stages=[parse,build]",
        folder=out / "minilm",
    )
    if run.exit_code:
        raise RuntimeError(run.record["error"])
    return run.folder


def peers(compile_mode: str, device: str = "cuda") -> dict[str, Encoder]:
    """Returns transformers in fp16, eager and compiled, with the pooling on the GPU and one copy back."""
    import torch

    model = minilm().to(device, torch.half)

    def embed(input_ids: Any, attention_mask: Any) -> Any:
        hidden = model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        # The mean's division by the length would cancel in the normalization.
        return torch.nn.functional.normalize((hidden * attention_mask[..., None]).sum(1, dtype=torch.float))

    def host_to_host(function: Callable[..., Any], feeds: Feeds) -> np.ndarray:
        with torch.inference_mode():
            tensors = (torch.from_numpy(feeds[name]).to(device, non_blocking=True) for name in _INPUTS)
            return function(*tensors).cpu().numpy()

    return {
        "eager": functools.partial(host_to_host, embed),
        f"torch.compile ({compile_mode})": functools.partial(
            host_to_host, torch.compile(embed, dynamic=True, mode=compile_mode)
        ),
    }


def _call_times_ms(encoder: Encoder, batches: Sequence[Feeds]) -> list[float]:
    return [1000 * harness.seconds(functools.partial(encoder, feeds)) for feeds in batches]


def _encode(engine: pipeline.Engine, feeds: Feeds) -> np.ndarray:
    return engine(feeds)["embedding"]


def _compare(encoder: Encoder, theirs: dict[str, Encoder], count: int) -> Iterator[Row]:
    """Times lengths that both sides have seen, and then lengths that the engine meets for the first time."""
    seen, new = ([sentences(count, length) for length in lengths[count]] for lengths in (_SEEN_LENGTHS, _NEW_LENGTHS))
    first_calls_ms = _call_times_ms(encoder, seen)
    cosine = min(float((encoder(feeds) * theirs["eager"](feeds)).sum(axis=1).min()) for feeds in seen)
    if not cosine >= _LEAST_COSINE:
        raise RuntimeError(f"the two sides do not give the same vectors: their cosine is {cosine}")
    turns = {name: functools.partial(_call_times_ms, call, seen) for name, call in {"ours": encoder, **theirs}.items()}
    times_ms = interleave(turns, len(seen), rounds=9)
    fastest = min(theirs, key=times_ms.__getitem__)
    work = f"MiniLM's shape, {count} {'sentence' if count == 1 else 'sentences'}"
    details = {"ms": times_ms, "least_cosine": cosine, "first_calls_ms": first_calls_ms}
    yield Row(f"{work}: ids to vectors", f"transformers, {fastest}", times_ms["ours"], times_ms[fastest], "ms", details)
    median_ms, new_ms = statistics.median(_call_times_ms(encoder, seen * 3)), _call_times_ms(encoder, new)
    details = {"new_lengths_ms": new_ms, "times_the_median": max(new_ms) / median_ms}
    yield Row(f"{work}: slowest new length", "the median of seen lengths", max(new_ms), median_ms, details=details)


def vectors(scratch: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    """Compares the two sides. The engine is built in another process while PyTorch compiles."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        building = pool.submit(build, scratch, arguments.out)
        theirs = peers(arguments.compile_mode)
        for count, lengths in _SEEN_LENGTHS.items():
            for encoder in theirs.values():
                _call_times_ms(encoder, [sentences(count, length) for length in lengths] * 2)
        run_folder = building.result()
    with pipeline.open_engine(run_folder, cache=scratch / "kernels") as engine:
        for count in _SEEN_LENGTHS:
            yield from _compare(functools.partial(_encode, engine), theirs, count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--compile-mode", default="default", help="torch.compile's; reduce-overhead adds a CUDA graph for each shape"
    )
    harness.main([vectors], parser, "text")
