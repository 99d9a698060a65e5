"""Runs several engines and onnxruntime graphs in order, as one model."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent import futures
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.errors import InputError, choices
from pipeline.core.record.parts import ChainLayout, ChainStep
from pipeline.core.signature import shapes
from pipeline.runtime import chain_steps
from pipeline.runtime.chain_steps import OnnxruntimeStep
from pipeline.runtime.engine import Engine
from pipeline.runtime.inference_stream import InferenceStream, Results
from pipeline.runtime.input_arrays import read_inputs
from pipeline.trt.session import EngineTensor, ExecutionContext

log = logging.getLogger(__name__)
CpuStep = Callable[[Mapping[str, Any]], dict[str, Any]]


class _EngineOutput:
    """Lends the next engine a tensor in the buffer of the one that makes it, which may not have finished yet."""

    def __init__(self, tensor: EngineTensor, context: ExecutionContext, stream: int) -> None:
        self.__cuda_array_interface__ = {
            "data": (context.buffers[tensor.name].pointer, False),
            "shape": context.shapes[tensor.name],
            "typestr": tensor.dtype.str,
            "stream": stream,
            "version": 3,
        }


class Chain:
    """Runs a model in several parts on arrays, and is called as an `Engine` is. Threads may share it."""

    def __init__(self, layout: ChainLayout, engines: Mapping[str, Engine], graphs: Mapping[str, Path]) -> None:
        self.layout, self.engines = layout, dict(engines)
        self._graphs, self._closed = graphs, False
        # An engine's own graph is opened only if a call falls outside its profiles.
        self._cpu_step = functools.cache(self._open_cpu_step)
        steps = [self.engines.get(step.part) or self._cpu_step(step.part) for step in layout.steps]
        taken = {name: tensor for step in reversed(steps) for name, tensor in step.inputs.items()}
        conditions = {step.when.tensor for step in layout.steps if step.when}
        taken = {name: EngineTensor(name, np.dtype(bool), (-1,), on_host=True) for name in conditions} | taken
        made = taken | {name: tensor for step in steps for name, tensor in step.outputs.items()}
        self.inputs: Mapping[str, EngineTensor] = {name: taken[name] for name in layout.inputs if name in taken}
        self.outputs: Mapping[str, EngineTensor] = {name: made[name] for name in layout.outputs}
        self._read_on_host = conditions | {
            name
            for step in layout.steps
            for name in step.inputs
            if not self._can_read_in_place(step, made.get(name, taken.get(name)))
        }

    def _open_cpu_step(self, part: str) -> OnnxruntimeStep:
        if part in self.engines:
            log.warning("Part '%s' runs on onnxruntime whenever its inputs are outside its engine's profiles.", part)
        return OnnxruntimeStep(part, self._graphs[part])

    def _can_read_in_place(self, step: ChainStep, made: EngineTensor | None) -> bool:
        """Tells whether a step can take a tensor from GPU memory as it is."""
        if step.part not in self.engines or step.cpu_graph or made is None:
            return False
        taken = self.engines[step.part].inputs.get(made.name, made)
        return not (taken.on_host or taken.is_shape_tensor) and taken.dtype == made.dtype and made.dtype.kind in "biuf"

    def __call__(self, inputs: Any, out: Mapping[str, Any] | None = None) -> Results:
        """Runs once. `inputs` is a dict by name, or one array. The returned arrays are the caller's to keep.

        Outputs named in `out` are written to those GPU arrays instead of being copied to the host.
        """
        return self.run(self._checked(inputs, out or {}), out or {})

    def run(
        self,
        tensors: dict[str, Any],
        out: Mapping[str, Any],
        cpu_steps: Mapping[str, CpuStep] | None = None,
        after_step: Callable[[str], None] | None = None,
    ) -> Results:
        """Runs once on unchecked tensors, for the pipeline's own checks and timing.

        `cpu_steps` take the place of the sessions on onnxruntime. `after_step` is called once each part has finished.
        """
        with contextlib.ExitStack() as lanes:
            for step in chain_steps.due(self.layout, tensors):
                if self._is_for_engine(step, tensors):
                    (lane,) = lanes.enter_context(self.engines[step.part].lane_pool.reserve(1))
                    tensors |= self._run_engine(step, lane, tensors, out)
                    if after_step:
                        lane.finish()
                else:
                    tensors |= (cpu_steps[step.part] if cpu_steps else self._cpu_step(step.part))(tensors)
                if after_step:
                    after_step(step.part)
        return {name: tensors[name] for name in self.layout.outputs}

    def _checked(self, inputs: Any, out: Mapping[str, Any]) -> dict[str, Any]:
        if self._closed:
            raise InputError("the engine is closed.", "open it again.")
        if not isinstance(inputs, Mapping):
            inputs = dict.fromkeys(list(self.inputs)[:1], inputs)
        if not self.inputs.keys() <= inputs.keys() <= set(self.layout.inputs):
            raise InputError(
                f"the model's inputs are {list(self.inputs)}, not {list(inputs)}.", "pass a dict with those keys."
            )
        for name in (name for name in inputs if name in self._read_on_host and name in self.inputs):
            if hasattr(inputs[name], "__cuda_array_interface__"):
                raise InputError(f"input '{name}' is read on the host.", "pass a numpy array.")
            if self.inputs[name].dtype != object:
                read_inputs({name: self.inputs[name]}, {name: inputs[name]})  # refuses a type that does not suit
        for name in out:
            if name not in self.outputs:
                raise InputError(f"the model has no output '{name}'.", choices(name, self.outputs))
            writers = [step for step in self.layout.steps if name in step.outputs]
            if name in self._read_on_host or any(step.runtime != "tensorrt" or step.cpu_graph for step in writers):
                raise InputError(f"output '{name}' is made or read on the host.", "leave it out of `out`.")
        return dict(inputs)

    def _is_for_engine(self, step: ChainStep, tensors: Mapping[str, Any]) -> bool:
        if not (step.cpu_graph and step.part in self.engines):
            return step.part in self.engines
        engine = self.engines[step.part]
        _, point = read_inputs(engine.inputs, {name: tensors[name] for name in engine.inputs})
        return any(shapes.holds(profile, point) for profile in engine.profiles)

    def _run_engine(
        self, step: ChainStep, lane: InferenceStream, tensors: Mapping[str, Any], out: Mapping[str, Any]
    ) -> Results:
        """Queues one engine, and waits for it only if one of its outputs goes to the host or to the caller."""
        engine = self.engines[step.part]
        arrays, point = read_inputs(engine.inputs, {name: tensors[name] for name in engine.inputs})
        try:
            context = lane.context(point)
        except InputError as error:
            raise InputError(f"part '{step.part}': {error.message}", error.fix) from error
        elsewhere = {*self._read_on_host, *self.layout.outputs, *context.data_dependent, *context.host}
        lent = {
            name: _EngineOutput(tensor, context, lane.stream)
            for name, tensor in engine.outputs.items()
            if name not in elsewhere and tensor.dtype.kind in "biuf"
        }
        lane.submit(arrays, point, lent | {name: array for name, array in out.items() if name in engine.outputs})
        return dict(lent) if len(lent) == len(engine.outputs) else lane.finish()

    def stream(self, batches: Iterable[Any], streams: int | None = None) -> Iterator[Results]:
        """Runs many inputs, `streams` at a time, so that one's steps overlap another's. Results come in order.

        A host array may be refilled once the next item is asked for; a GPU array, once its result has come.
        """
        depth = 2 if streams is None else streams
        if depth < 1:
            raise InputError(f"streams={depth} is not valid.", "use 1 or more.")
        with futures.ThreadPoolExecutor(depth) as pool:
            running: deque[futures.Future[Results]] = deque()
            for inputs in batches:
                tensors = {
                    name: value if hasattr(value, "__cuda_array_interface__") else np.array(value)
                    for name, value in self._checked(inputs, {}).items()
                }
                running.append(pool.submit(self.run, tensors, {}))
                if len(running) == depth:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()

    def close(self) -> None:
        """Frees all GPU memory. Arrays that were returned stay valid."""
        self._closed = True
        self._cpu_step.cache_clear()
        for engine in self.engines.values():
            engine.close()

    def __enter__(self) -> Chain:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
