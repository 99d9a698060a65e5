import functools
import gc
import itertools
import os
import sys
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from pipeline.cli.main import COMMANDS, main
from pipeline.core import system
from pipeline.trt import cuda, library
from pipeline.trt.cuda import bindings_layer, devices
from tests import cases, doubles, support, warm

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
gc.set_threshold(200_000)  # as the command does
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process that a test starts compiles the pipeline again

# The double's times mean nothing, so it is timed briefly unless a test says otherwise.
BRIEF = {"benchmark.duration_s": 0, "benchmark.warmup_ms": 0}


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (problem := devices.find_driver().problem):
        pytest.skip(f"no GPU: {problem}")


@pytest.fixture(autouse=True)
def isolated(request, tmp_path, monkeypatch):
    """Each test has its own working folder, and sees no real GPU unless it is marked `gpu`."""
    monkeypatch.chdir(tmp_path)
    for name in ("TMPDIR", "TEMP"):  # where children keep their locks, so that tests do not queue for one GPU
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
        monkeypatch.setattr(system, "has_cuda_driver", lambda: False)
        warm.use_for_children(monkeypatch.setattr)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # it matters only when the power fails
    devices.find_driver.cache_clear()
    yield
    devices.find_driver.cache_clear()


@pytest.fixture
def cli(tmp_path, capsys):
    """Runs the command line: in this process, or in a new one where `env` is given."""
    numbers = itertools.count()

    def run(*arguments, env=None):
        words, folder = list(map(str, arguments)), tmp_path / f"run{next(numbers)}"
        if not (words and words[0] in COMMANDS):
            words += [f"hydra.run.dir={folder}", f"hydra.sweep.dir={folder}"]
            if doubles.VARIABLE in (env or os.environ):
                given = {word.partition("=")[0] for word in words}
                words += [f"{key}={value}" for key, value in BRIEF.items() if key not in given]
        if env is not None:
            return support.python("-m", "pipeline", *words, env=env, folder=folder)
        capsys.readouterr()
        code = main(words)
        return support.Outcome(code, *capsys.readouterr(), folder)

    return run


@pytest.fixture(scope="session")
def case_folder(tmp_path_factory):
    cases.write_all(folder := tmp_path_factory.mktemp("cases"))
    return folder


@pytest.fixture
def conv(tmp_path):
    """The override for a small model with a dynamic batch."""
    return f"model.onnx={support.conv_file(tmp_path / 'conv.onnx')}"


@pytest.fixture
def double(tmp_path):
    """Makes the environment for a host with a stand-in GPU."""
    return functools.partial(doubles.environment, tmp_path / "double")


@pytest.fixture(params=["double", pytest.param("real", marks=pytest.mark.gpu)])
def gpu_host(request, double):
    """The environment for a host with a GPU. The same test runs on the double and on a real one."""
    return double() if request.param == "double" else {}


@pytest.fixture
def driver_double(tmp_path, monkeypatch, double):
    """The double inside this process as well as in its children. Returns the stand-in CUDA driver."""
    for name, value in double().items():
        monkeypatch.setenv(name, value)
    driver, name, module = doubles.install(monkeypatch.setattr, tmp_path / "double")
    monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(bindings_layer, "driver", driver)
    caches = (cuda.open_cuda, library._library, devices.find_driver)
    for cache in caches:
        cache.cache_clear()
    yield driver
    for cache in caches:
        cache.cache_clear()


@pytest.fixture(params=["double", pytest.param("real", marks=pytest.mark.gpu)])
def any_gpu(request):
    """Gives this process and its children a GPU."""
    if request.param == "double":
        request.getfixturevalue("driver_double")
    yield
    gc.collect()  # pinned arrays are freed through the driver, so before the double goes
