"""Times an engine that takes images of any proportions beside one of a single size. python -m benchmarks.image_sizes

The model has DETR's shape and random weights. Both engines come from its checkpoint, and are verified on photographs.
"""

from __future__ import annotations

import argparse
import functools
import importlib
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import pipeline
from benchmarks import checkpoints, harness
from benchmarks.harness import Row
from pipeline.core.overrides import override

_USUAL, _OTHER = (800, 1066), (1201, 800)
_CALLS = 30


def _save_detr(folder: Path) -> None:
    import torch

    transformers = importlib.import_module("transformers")
    torch.manual_seed(0)
    config = transformers.DetrConfig(backbone_config=transformers.ResNetConfig(out_features=["stage4"]), num_labels=91)
    model = transformers.DetrForObjectDetection(config)
    for name, weight in model.state_dict().items():
        if name.endswith("layer.2.normalization.weight"):  # untrained residual blocks would overflow fp16
            weight *= 0.2
    model.save_pretrained(folder)
    transformers.DetrImageProcessor().save_pretrained(folder)


def _build(scratch: Path, folder: Path, *overrides: str) -> Path:
    places = {"model.checkpoint": "detr", "verify.data": "photographs", "engines_dir": f"engines-{folder.name}"}
    paths = (override(key, str(scratch / name)) for key, name in places.items())
    run = pipeline.run(*paths, "precision=fp16", "stages=[build,verify]", *overrides, folder=folder)
    if run.status != "passed":
        raise RuntimeError(f"the run in {folder} is {run.status}: {run.record.get('error', 'it needs a GPU')}")
    return run.folder


def _image(size: tuple[int, int]) -> dict[str, np.ndarray]:
    return {"pixel_values": np.random.default_rng(0).standard_normal((1, 3, *size), np.float32)}


def sizes(scratch: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    """Compares host-to-host calls at the opt size, and times the first call at another size."""
    _save_detr(scratch / "detr")
    checkpoints.write_data("photographs", scratch)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        one_size = f"shapes=pixel_values:1x3x{_USUAL[0]}x{_USUAL[1]}"
        runs = (
            pool.submit(_build, scratch, arguments.out / "range"),
            pool.submit(_build, scratch, arguments.out / "fixed", one_size),
        )
        ranged, fixed = (run.result() for run in runs)
    with (
        pipeline.open_engine(fixed) as of_one_size,
        pipeline.open_engine(ranged, cache=scratch / "kernels") as specialized,
        pipeline.open_engine(ranged, max_graphs=0, cache=scratch / "generic") as generic,
    ):
        engines = {"one size": of_one_size, "specialized": specialized, "generic": generic}
        usual, other = _image(_USUAL), _image(_OTHER)
        turns = {name: harness.repeat(functools.partial(engine, usual), _CALLS) for name, engine in engines.items()}
        times_ms = harness.interleave(turns, _CALLS)
        for kernels in ("specialized", "generic"):
            work = f"A range of sizes, {kernels} kernels"
            yield Row(work, "an engine of one size", times_ms[kernels], times_ms["one size"])
            first_ms = 1000 * harness.seconds(functools.partial(engines[kernels], other))
            yield Row(f"{work}: the first call at a new size", "a size that it has seen", first_ms, times_ms[kernels])


if __name__ == "__main__":
    harness.main([sizes], argparse.ArgumentParser(description=__doc__), "image-sizes")
