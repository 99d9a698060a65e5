"""Small graphs, and ways to run the pipeline on them."""

import json
import os
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from pipeline.graph.execution import cpu
from pipeline.graph.files.normalize import normalize
from tests import doubles, warm

ROOT = Path(__file__).resolve().parents[1]
SHARED = Path(os.environ.get("PIPELINE_SHARED", ROOT.parent / "shared"))


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"third-party file {name} is not in {SHARED}")
    return SHARED / name


def unpack_package(requirement, folder):
    """Unpack a wheel without installing it or what it needs. Returns its version."""
    command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder, requirement]
    subprocess.run(command, check=True)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return wheel.name.split("-")[1]


def proto(text, opset=17, seed=0, **weights):
    """A model from onnx.parser text. A weight is an array, or a shape to fill with seeded values."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}, "local" : 1]>\n{text}')
    rng = np.random.default_rng(seed)
    for name, value in weights.items():
        if isinstance(value, tuple):
            value = (rng.standard_normal(value) / np.sqrt(np.prod(value[1:]))).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    for node in model.graph.node:
        node.name = node.name or f"make_{node.output[0]}"
    return model


def graph(text, **options):
    return normalize(ir.from_proto(proto(text, **options)))


def save(path, text, **options):
    onnx.save(proto(text, **options), path)
    return path


def evaluate(model, **feeds):
    with cpu.open_model(model) as run:
        return run(feeds)


def assert_valid(model):
    onnx.checker.check_model(ir.to_proto(model), full_check=True)


CONV = """
g (float[n, 3, 8, 8] x) => (float[n, 8, 8, 8] y) {
    c = Conv<pads=[1, 1, 1, 1]>(x, w)
    y = Tanh(c)
}"""


def conv_file(path, seed=0):
    return save(path, CONV, seed=seed, w=(8, 3, 3, 3))


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


@dataclass
class Outcome:
    code: int
    out: str
    err: str
    folder: Path

    @property
    def record(self):
        return read_json(self.folder / "run.json")

    def __getitem__(self, stage):
        return self.record["stages"][stage]

    @property
    def notes(self):
        return "\n".join(note["text"] for note in self.record["notes"])

    def ok(self):
        log = (self.folder or Path()) / "run.log"
        assert self.code == 0, self.out + self.err + (log.read_text(encoding="utf-8")[-3000:] if log.exists() else "")
        return self

    def refused(self, *phrases, code=2):
        assert self.code == code, self.out + self.err
        assert "Traceback" not in self.err
        assert "fix: " in self.err
        for phrase in phrases:
            assert phrase in self.err
        return self


def start(arguments, cwd, env=None, python=None, **options):
    """A new interpreter, for tests of start-up, signals and the process tree. `python()` is far quicker."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"PYTHONPATH": paths, "PYTHONIOENCODING": "utf-8"} | (env or {})
    command = [*(python or [sys.executable]), *map(str, arguments)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=cwd, env=variables, encoding="utf-8", **pipes, **options)


def finish(process, folder=None):
    try:
        out, err = process.communicate(timeout=900)
    finally:
        process.kill()
    return Outcome(process.returncode, out, err, folder)


def python(*arguments, env=None, folder=None):
    """Run Python to its end in the working folder. It is a warm process, unless it needs a real GPU or a new start."""
    sees_no_gpu = os.environ.get("CUDA_VISIBLE_DEVICES") == "-1"
    quick = sees_no_gpu and set(env or ()) <= {doubles.VARIABLE, "PYTHONPATH"}
    return finish(start(arguments, Path.cwd(), env, warm.python() if quick else None), folder)
