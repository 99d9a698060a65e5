"""Decides which steps of a chain run, and runs those that stay on onnxruntime."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.record.parts import ChainLayout, ChainStep
from pipeline.trt.session import EngineTensor

_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}


def due(layout: ChainLayout, tensors: Mapping[str, Any]) -> Iterator[ChainStep]:
    """Yields the steps whose condition holds, in order. The caller adds each step's outputs to `tensors`."""
    for step in layout.steps:
        if step.when is None or bool(np.asarray(tensors[step.when.tensor]).reshape(-1)[0]) == step.when.value:
            yield step


class OnnxruntimeStep:
    """Runs one graph on onnxruntime's CPU provider. Threads may share it."""

    def __init__(self, name: str, path: Path) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.add_session_config_entry("session.disable_quant_qdq", "1")  # fused int8 kernels saturate on some CPUs
        # Each session has its own threads, which would otherwise go on spinning while the next step runs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self._session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's exception types share no base of their own
            raise InputError(
                f"onnxruntime {onnxruntime.__version__} cannot load part '{name}': {error}", "upgrade onnxruntime."
            ) from error
        self._name = name
        self.inputs = {value.name: _described(value) for value in self._session.get_inputs()}
        self.outputs = {value.name: _described(value) for value in self._session.get_outputs()}

    def __call__(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Runs the graph on those of the tensors that it reads."""
        feeds = {
            name: tensors[name] if tensor.dtype == object else np.asarray(tensors[name], tensor.dtype)
            for name, tensor in self.inputs.items()
        }
        try:
            return dict(zip(self.outputs, self._session.run(None, feeds), strict=True))
        except Exception as error:
            raise InputError(f"part '{self._name}' cannot run on these inputs: {error}", "check the inputs.") from error


def _described(value: Any) -> EngineTensor:
    """Describes a graph's input or output as an engine's are. Lists and strings have the type `object`."""
    name = value.type.removeprefix("tensor(").removesuffix(")") if value.type.startswith("tensor(") else "string"
    shape = tuple(size if isinstance(size, int) else -1 for size in value.shape or ())
    return EngineTensor(value.name, np.dtype(_NUMPY_NAMES.get(name, name)), shape, on_host=True)
