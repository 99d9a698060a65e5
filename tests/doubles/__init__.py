"""Stand-ins for what cannot run without a GPU: the CUDA driver, running an engine, and classic TensorRT's libraries.

Parsing and building stay real, on TensorRT-RTX. Every name and call is checked against real bindings: see strict.py.
"""

import importlib.metadata
import json
import os
import sys
from pathlib import Path

VARIABLE = "PIPELINE_TEST_DOUBLE"
ROOT = Path(__file__).resolve().parents[2]


def environment(state, **options):
    """Variables under which a process, and its children, see the double. Options are those of `install`."""
    Path(state).mkdir(parents=True, exist_ok=True)
    paths = [str(Path(__file__).parent / "site"), str(ROOT), os.environ.get("PYTHONPATH", "")]
    return {VARIABLE: json.dumps({"state": str(state), **options}), "PYTHONPATH": os.pathsep.join(filter(None, paths))}


def install(assign, state, classic=None, api=None, gpus=1, gpu="Test GPU", capability=(8, 6), card=1, **faults):
    """`classic` is a version to present as classic TensorRT, and `api` a dump of that version's real bindings."""
    from pipeline.core import system
    from tests.doubles import cuda_driver, tensorrt

    driver = cuda_driver.Driver(gpus, gpu, capability, card, faults.get("cuda", 13000), faults.get("sms", 28))
    assign(system, "has_cuda_driver", lambda: gpus > 0)
    import cuda.bindings as bindings

    assign(bindings, "driver", driver)
    if layer := sys.modules.get("pipeline.trt.cuda.bindings_layer"):
        assign(layer, "driver", driver)
    if classic:
        version = importlib.metadata.version
        assign(importlib.metadata, "version", lambda package: classic if package == "tensorrt" else version(package))
    name = "tensorrt" if classic else "tensorrt_rtx"
    return driver, name, tensorrt.module(name, driver, Path(state), classic, api, faults)


def install_in_this_process():
    driver, name, module = install(setattr, **json.loads(os.environ[VARIABLE]))
    sys.modules[name] = module
    sys.modules["cuda.bindings.driver"] = driver
