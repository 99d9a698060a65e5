"""Runs models on onnxruntime's CPU provider, with substitutes for the nodes that it cannot run."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from pipeline.core import files, time_limits
from pipeline.core.errors import InputError
from pipeline.core.units import MIB
from pipeline.graph.edit import all_nodes
from pipeline.graph.execution import exact_kernels
from pipeline.graph.execution.piecewise import NoSubstituteError, PiecewiseRunner, Substitute
from pipeline.graph.files import load
from pipeline.graph.files.declared_shapes import drop_if_stale
from pipeline.graph.files.normalize import normalize
from pipeline.graph.files.tensors import all_tensors

Arrays = dict[str, np.ndarray]
Run = Callable[[Mapping[str, np.ndarray]], Arrays]
LOOP_LIMIT_S = 3 * time_limits.MINUTE_S
_SECONDS_PER_MIB = 5  # of weights, on top of either limit
_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}
_CHECK_INPUTS = "check that the graph accepts the profile's shapes, or give valid inputs with verify.data=."
_SOURCE_LOCATION = re.compile(r"\S+\.(?:cc|h):\d+ (?:.*? was false\.|\w+|.*?\)(?: const)?) (?=[A-Z])")
_AT_NODE = re.compile(r".*while running (?P<op>\S+) node\. Name:'(?P<node>.*?)' Status Message: (?P<reason>.*)")


class CannotRunError(InputError):
    """onnxruntime refused a model or its inputs."""


class NodeFailedError(CannotRunError):
    """onnxruntime loaded the model, and stopped at this node."""

    def __init__(self, node: str, op: str, reason: str) -> None:
        super().__init__(f"onnxruntime cannot run {op} '{node}' on these inputs: {reason}", _CHECK_INPUTS)
        self.node, self.op, self.reason = node, op, reason


def _reason(error: Exception) -> str:
    text = " ".join(str(error).split())
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?", "", text)
    return _SOURCE_LOCATION.sub("", text).strip()[:400]


class _CannotLoadError(CannotRunError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"onnxruntime {ort.__version__} cannot load the model, so there is no reference: {reason}",
            "upgrade onnxruntime or export for an older version; stages=[parse,build] builds without verifying.",
        )
        self.reason = reason


@dataclass(frozen=True)
class CpuRunner:
    """Runs an open model when it is called."""

    call: Run
    substitutes: Sequence[Substitute] = ()  # the nodes that onnxruntime could not run, known after the first call

    def __call__(self, feeds: Mapping[str, np.ndarray]) -> Arrays:
        return self.call(feeds)


class EndlessRunError(InputError):
    """One inference passed its time limit. Unlike a refusal, this is never worth another try."""


@contextlib.contextmanager
def open_file(path: Path) -> Iterator[CpuRunner]:
    """Opens a user's file, with onnxruntime's optimizations. It is edited only where the results would be wrong."""
    saved = load.parse(path)
    limit_s = _limit_s(saved)
    with contextlib.ExitStack() as stack:
        if exact_kernels.needs_editing(saved) or drop_if_stale(saved):
            drop_if_stale(saved := load.load(path))  # onnxruntime would trust the declared shapes
            path = stack.enter_context(_saved(exact_kernels.exact_form(normalize(saved))))
        del saved  # it holds a copy of the weights
        yield _open(path, stack, _Options(literal=False, limit_s=limit_s))


@contextlib.contextmanager
def open_model(model: ir.Model) -> Iterator[CpuRunner]:
    """Opens a normalized graph, to run every node as written and in order, which rounding and probes rely on."""
    with _saved(exact_kernels.exact_form(model)) as path, contextlib.ExitStack() as stack:
        yield _open(path, stack, _Options(literal=True, limit_s=_limit_s(model)))


@dataclass(frozen=True)
class _Options:
    literal: bool
    limit_s: float | None  # of one inference

    def check_time(self, elapsed_s: float) -> None:
        """Raises EndlessRunError once an inference has passed its limit."""
        if self.limit_s is not None and elapsed_s > self.limit_s:
            raise EndlessRunError(
                f"the CPU was still running one inference of the model after {self.limit_s:g} s, and was stopped.",
                "if a Loop never ends on these inputs, give it a trip count, or give real inputs with verify.data=. "
                + time_limits.LONGER,
            )


def _limit_s(model: ir.Model) -> float | None:
    """Returns how long one inference may take. Only a Loop can run for ever, so it is given up on sooner."""
    graphs = [model.graph, *(function.graph for function in model.functions.values())]
    has_loop = any(node.op_type == "Loop" for graph in graphs for node in all_nodes(graph))
    weights_mib = sum(tensor.nbytes for tensor in all_tensors(model)) // MIB
    return time_limits.in_force((LOOP_LIMIT_S if has_loop else time_limits.HOUR_S) + _SECONDS_PER_MIB * weights_mib)


def _open(path: Path, stack: contextlib.ExitStack, how: _Options) -> CpuRunner:
    try:
        return CpuRunner(stack.enter_context(_session(path, how)))
    except _CannotLoadError as error:
        return _in_pieces(path, stack, error, how)


def _in_pieces(path: Path, stack: contextlib.ExitStack, refusal: _CannotLoadError, how: _Options) -> CpuRunner:
    def try_open(piece: ir.Model) -> Run | None:
        with contextlib.ExitStack() as trial, contextlib.suppress(_CannotLoadError):
            run = trial.enter_context(_session(trial.enter_context(_saved(piece)), how))
            stack.enter_context(trial.pop_all())
            return run
        return None

    def call(feeds: Mapping[str, np.ndarray]) -> Arrays:
        try:
            return pieces(feeds)
        except NoSubstituteError as error:
            raise _CannotLoadError(f"{refusal.reason.rstrip('.')}; {error}.") from error

    model = load.load(path)
    if model.ir_version > onnx.IR_VERSION or model.opset_imports.get("", 0) > onnx.defs.onnx_opset_version():
        raise refusal  # onnx does not know what such a file means either
    pieces = PiecewiseRunner(normalize(model), try_open, how.check_time)
    return CpuRunner(call, pieces.substitutes)


@contextlib.contextmanager
def _session(path: Path, how: _Options) -> Iterator[Run]:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.enable_mem_pattern = False  # it would reserve a second copy of the peak
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.disable_quant_qdq", "1")  # fused int8 kernels saturate on some CPUs
    if how.literal:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        options.enable_mem_reuse = False
        options.add_session_config_entry("session.disable_prepacking", "1")
    try:
        sessions = [ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])]
    except Exception as error:  # onnxruntime's exception types share no base of their own
        raise _CannotLoadError(_reason(error)) from error
    try:
        with futures.ThreadPoolExecutor(1) as pool:
            yield lambda feeds: _run(sessions[0], feeds, pool, how)
    finally:
        sessions.clear()  # Windows cannot delete weights that a session still maps


def _typed(array: np.ndarray, kind: str) -> np.ndarray:
    name = kind.removeprefix("tensor(").removesuffix(")")
    return np.asarray(array, _NUMPY_NAMES.get(name, name)) if kind.startswith("tensor(") else array


def _run(
    session: ort.InferenceSession, feeds: Mapping[str, np.ndarray], pool: futures.Executor, how: _Options
) -> Arrays:
    typed = {tensor.name: _typed(feeds[tensor.name], tensor.type) for tensor in session.get_inputs()}
    options = ort.RunOptions()
    options.log_severity_level = 4
    # On another thread, so that neither Ctrl-C nor the time limit need wait for the inference.
    future, started = pool.submit(session.run, None, typed, options), time.monotonic()
    try:
        while not futures.wait([future], 0.1).done:
            how.check_time(time.monotonic() - started)
        return {tensor.name: array for tensor, array in zip(session.get_outputs(), future.result(), strict=True)}
    except (KeyboardInterrupt, EndlessRunError):
        options.terminate = True
        raise
    except Exception as error:
        if place := _AT_NODE.match(reason := _reason(error)):
            raise NodeFailedError(**place.groupdict()) from error
        raise CannotRunError(f"onnxruntime cannot run the model on these inputs: {reason}", _CHECK_INPUTS) from error


@contextlib.contextmanager
def _saved(model: ir.Model) -> Iterator[Path]:
    """Saves the model in a scratch folder. Through a file, large weights are mapped and not copied."""
    with files.scratch_folder() as folder:
        load.save(model, path := folder / "model.onnx", inline_limit_bytes=8 * MIB)
        yield path
