"""Runs the parts in this folder as one model, with TensorRT, cuda-bindings, numpy and perhaps onnxruntime.

    python infer.py [inputs.npz] [outputs.npz]

With no inputs it runs on ones. From Python, `Chain()` takes and returns a dict of arrays. export.json lists the names,
types and shapes, the steps, and the packages to install.
"""

from __future__ import annotations

import importlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.deploy.infer import FOLDER, Engine, run_command


class Chain:
    """Runs the steps in order, from one thread. Tensors pass from one to the next through the host."""

    def __init__(self, folder: Path = FOLDER, device: int = 0) -> None:
        self.folder, self.manifest = folder, json.loads((folder / "export.json").read_bytes())
        self.layout, self.parts = self.manifest["parts_layout"]["chain"], self.manifest["parts"]
        self.inputs, self.outputs = self.layout["inputs"], self.layout["outputs"]
        self.engines = {name: Engine(folder, device, name) for name, part in self.parts.items() if "runtime" in part}
        self.sessions: dict[str, Any] = {}

    def __call__(self, inputs: dict[str, Any]) -> dict[str, Any]:
        if set(inputs) != set(self.inputs):
            raise ValueError(f"the model takes {self.inputs}, not {list(inputs)}.")
        tensors = dict(inputs)
        for step in self.layout["steps"]:
            if (when := step.get("when")) and bool(np.ravel(tensors[when["tensor"]])[0]) != when["value"]:
                continue
            engine, feeds = self.engines.get(step["part"]), {name: tensors[name] for name in step["inputs"]}
            if engine and not (step.get("cpu_graph") and engine.profile_for(feeds) is None):
                tensors |= engine({name: feeds[name] for name in engine.inputs})
            else:
                tensors |= self._on_cpu(step["part"], feeds)
        return {name: tensors[name] for name in self.outputs}

    def _on_cpu(self, part: str, feeds: dict[str, Any]) -> dict[str, Any]:
        if part not in self.sessions:
            onnxruntime = importlib.import_module("onnxruntime")
            options = onnxruntime.SessionOptions()
            options.log_severity_level = 4
            options.add_session_config_entry("session.disable_quant_qdq", "1")  # its int8 kernels can saturate
            path = str(self.folder / self.parts[part]["graph"])
            self.sessions[part] = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        session, numpy_names = self.sessions[part], {"float": "float32", "double": "float64", "string": "object"}
        for value in (value for value in session.get_inputs() if value.type.startswith("tensor(")):
            element = value.type[len("tensor(") : -1]
            feeds[value.name] = np.asarray(feeds[value.name], numpy_names.get(element, element))
        try:
            results = session.run(None, feeds)
        except Exception as error:  # onnxruntime's exception types share no base of their own
            raise ValueError(f"part '{part}' cannot run on these inputs: {error}") from error
        return {value.name: result for value, result in zip(session.get_outputs(), results, strict=True)}

    def ones(self) -> dict[str, np.ndarray]:
        """Returns inputs at the first profile's opt. A shape tensor's profile holds its values."""
        opt = {name: span["opt"] for name, span in self.manifest["profiles"][0].items()}
        return {
            tensor["name"]: np.reshape(opt[tensor["name"]], tensor["shape"])
            if tensor.get("is_shape_tensor")
            else np.ones(opt[tensor["name"]])
            for tensor in self.manifest["inputs"]
        }


if __name__ == "__main__":
    run_command(Chain)
