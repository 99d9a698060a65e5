"""Picks the command, and turns every failure into one message and an exit code."""

from __future__ import annotations

import importlib
import io
import sys
from collections.abc import Sequence

import pipeline
from pipeline.core import interrupts
from pipeline.core.errors import EXIT_INTERRUPTED, InputError, choices, expected
from pipeline.report.text import print_error

COMMANDS = {
    "doctor": "doctor",
    "cache": "cache",
    "report": "report",
    "explain": "explain",
    "import-trtexec": "import_trtexec",
    "export": "export",
    "status": "status",
    "infer": "infer",
}

HELP = """\
Parse an ONNX model, build a TensorRT engine, verify it against onnxruntime and benchmark it.

  python -m pipeline model=yolov5 precision=fp16
  python -m pipeline model.onnx=my.onnx shapes=input:8x3x224x224
  python -m pipeline model.checkpoint=hf://timm/resnet18.a1_in1k verify.data=photos
  python -m pipeline -m model=yolov5,superres precision=fp32,fp16 batch=1,8

Main keys (--cfg job prints them all):
  model          a YAML in conf/model/: {models}
  model.onnx     a path, hf://owner/repo/file, or an https URL with model.sha256
  model.checkpoint
                 hf://owner/repo or a checkpoint's folder, to convert to ONNX first
  precision      native (default), fp32, tf32, fp16, bf16, int8, fp8, int4
  shapes         name:1x3x8x8, or '[ids:1x128,mask:1x128]'
  batch          8, or [min,opt,max]
  workspace      3GiB, 512MiB; a bare number is MiB
  timing_cache   a trtexec cache file, a folder that hosts share, or null
  verify.data    real inputs: .npy, .npz, a folder of images or audio, or a file of sentences
  export.to      where each job that passes exports itself
  tune           true searches for a faster engine that still verifies
  stages         [parse,build,verify,benchmark]

Options:
  -m, --multirun     sweep over comma-separated values
  --config-dir DIR   your own configs; ./conf is always read

Commands (each has --help):
  doctor             check the GPU, driver and libraries; --self-test also runs every stage
  cache              list, show, check, merge, prune, export or import engines and caches
  report DIR...      make a report again, or compare runs
  explain FILE...    advice from trtexec's logs and exports, or from a run
  import-trtexec     the config that does what a trtexec command does
  export DIR --to    a run's or a sweep's engines to deploy: plain, for Triton or for Ultralytics
  infer DIR INPUT... an export's or a run's answers for images, text or audio
  status [KEY=...]   whether each export is current, and if not, why

Exit codes: 0 passed, 1 our bug, 2 bad input, 3 build failed, 4 verification failed, 5 regression,
6 an export is not current, 130 interrupted.\
"""


def main(arguments: Sequence[str]) -> int:
    """Runs a command, and returns its exit code."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    interrupts.listen()
    try:
        return _dispatch(list(arguments))
    except BrokenPipeError:
        return 0
    except (Exception, KeyboardInterrupt) as error:
        if interrupts.was_interrupted(error):
            print_error("interrupted.", "")
            return EXIT_INTERRUPTED
        if (known := expected(error)) is None:
            raise
        print_error(known.message, known.fix)
        return known.exit_code


def _dispatch(arguments: list[str]) -> int:
    first = arguments[0] if arguments else ""
    if first in COMMANDS:
        return importlib.import_module(f"pipeline.cli.{COMMANDS[first]}").main(arguments[1:])
    if first == "help" or {"-h", "--help"} & set(arguments):
        from pipeline.cli.compose.locations import bundled_conf

        print(HELP.format(models=", ".join(sorted(path.stem for path in (bundled_conf() / "model").glob("*.yaml")))))
        return 0
    if first == "--version":
        print(pipeline.__version__)
        return 0
    if first and "=" not in first and not first.startswith(("-", "~", "+")):
        as_model = f"to build it, write model.onnx={first}" if first.lower().endswith(".onnx") else ""
        raise InputError(
            f"there is no command '{first}'.", as_model or f"write settings as key=value, or {choices(first, COMMANDS)}"
        )
    from pipeline.trt import early_start

    if _is_one_run_on_the_gpu(arguments):
        early_start.start()
    try:
        return importlib.import_module("pipeline.cli.build").main(arguments)
    finally:
        early_start.discard()


def _is_one_run_on_the_gpu(arguments: Sequence[str]) -> bool:
    """Guesses from the command line alone whether this process will run an engine. A wrong guess only costs time."""
    stages = next((argument for argument in arguments if argument.startswith("stages=")), "verify")
    runs_engine = "verify" in stages or "benchmark" in stages
    return runs_engine and not {"-m", "--multirun", "-c", "--cfg", "--info"} & set(arguments)
