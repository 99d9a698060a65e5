"""Loads the `nn.Module` that a user's function returns, and its state dict."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

import pipeline
from pipeline.core import files
from pipeline.core.errors import InputError, choices
from pipeline.sources.checkpoints.failures import failing_as
from pipeline.sources.checkpoints.specs import BATCH, ExportSpec
from pipeline.sources.checkpoints.torch_model import Tensors, TorchModel, like_examples

_RETURN = "end the function with `return model, (example,)`, or with a dict of examples by argument name."
_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "model.")  # of DataParallel, torch.compile and Lightning


def load(spec: ExportSpec) -> TorchModel:
    """Calls the function. Inputs are named after the arguments of `forward`."""
    checkpoint = spec.checkpoint
    assert checkpoint.path and checkpoint.function
    torch.manual_seed(0)  # weights that nothing loads are then the same in every process
    with _noting_files() as read:
        returned = _function(checkpoint.path, checkpoint.function)()
        if not (isinstance(returned, tuple | list) and len(returned) == 2 and isinstance(returned[0], torch.nn.Module)):
            raise InputError(f"{checkpoint.name} does not return an nn.Module and example inputs.", _RETURN)
        module, examples = returned[0].cpu().float().eval(), returned[1]
        by_keyword = isinstance(examples, Mapping)
        arguments = dict(examples) if by_keyword else _by_name(module, examples)
        tensors = {
            name: value.detach().cpu().float() if value.is_floating_point() else value.cpu()
            for name, value in arguments.items()
            if isinstance(value, torch.Tensor)
        }
        nested = [name for name, value in arguments.items() if name not in tensors and _holds_tensors(value)]
        if nested or not tensors:
            raise InputError(f"the example inputs of {checkpoint.name} are not one tensor for each argument.", _RETURN)

        def call(inputs: Tensors) -> Any:
            return module(**arguments | inputs) if by_keyword else module(*(arguments | inputs).values())

        if checkpoint.weights:
            _load_weights(module, checkpoint.weights)
        with torch.no_grad(), failing_as("the model fails on its own example inputs", "the log has the traceback."):
            call({name: tensor.clone() for name, tensor in tensors.items()})
    batch_size = next((len(tensor) for tensor in tensors.values() if tensor.ndim), None)
    batched = [name for name, tensor in tensors.items() if spec.dynamic_batch and tensor.shape[:1] == (batch_size,)]
    return TorchModel(
        module,
        call,
        shapes={name: tuple(tensor.shape) for name, tensor in tensors.items()},
        make_inputs=like_examples(tensors),
        dynamic_axes={name: {0: BATCH} for name in batched},
        dependencies={
            _relative(path, checkpoint.path.parent): files.sha256_of(path)
            for path in sorted(read - {checkpoint.path, checkpoint.weights})
        },
    )


def _holds_tensors(value: Any) -> bool:
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return hasattr(value, "shape") or any(map(_holds_tensors, parts))


def _function(path: Path, name: str) -> Any:
    sys.path.insert(0, str(path.parent))
    sys.dont_write_bytecode = True  # it would hide an edit of the same size within the same second
    location = importlib.util.spec_from_file_location("_model_module", path)
    assert location
    code = sys.modules[location.name] = importlib.util.module_from_spec(location)
    exec(compile(path.read_bytes(), path, "exec"), vars(code))
    if not callable(function := getattr(code, name, None)):
        functions = [key for key, value in vars(code).items() if inspect.isfunction(value)]
        raise InputError(f"'{path}' has no function '{name}'.", choices(name, functions) if functions else _RETURN)
    return function


def _by_name(module: torch.nn.Module, examples: Any) -> dict[str, Any]:
    values = examples if isinstance(examples, tuple | list) else (examples,)
    parameters = inspect.signature(module.forward).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    return {names[index] if index < len(names) else f"input_{index}": value for index, value in enumerate(values)}


def _load_weights(module: torch.nn.Module, path: Path) -> None:
    fix = "save only tensors, with torch.save(model.state_dict(), FILE) or as safetensors."
    with failing_as(f"cannot read '{path}' as weights alone, without running code from it", fix):
        if path.suffix.lower() == ".safetensors":
            from safetensors.torch import load_file

            state = load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
        state = next((state[key] for key in ("state_dict", "model_state_dict", "model") if key in state), state)
        names = set(state.keys())
    expected = module.state_dict(keep_vars=True)
    for prefix in _WRAPPER_PREFIXES:
        if names.isdisjoint(expected) and all(name.startswith(prefix) for name in names):
            state = {name.removeprefix(prefix): tensor for name, tensor in state.items()}
            names = set(state)
    loaded = {id(expected[name]) for name in names & expected.keys()}  # tied weights are saved once
    problems = [
        *(f"it lacks {name}" for name, tensor in expected.items() if id(tensor) not in loaded),
        *(f"the model has no {name}" for name in sorted(names - expected.keys())),
        *(
            f"{name} is {list(state[name].shape)} in it and {list(tensor.shape)} in the model"
            for name, tensor in expected.items()
            if name in names and state[name].shape != tensor.shape
        ),
    ]
    if problems:
        raise InputError(
            f"'{path}' does not fit the model: {'; '.join(problems[:4])}.", "build the model as it was for training."
        )
    module.load_state_dict(state, strict=False)


@contextlib.contextmanager
def _noting_files() -> Iterator[set[Path]]:
    """Yields a set that ends up with the files that the block imported or read, other than installed packages'."""
    opened: list[str] = []
    before, read = set(sys.modules), set[Path]()

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str) and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            opened.append(os.path.abspath(arguments[0]))

    sys.addaudithook(note)
    with contextlib.suppress(ImportError):  # it opens files in native code, which Python's hook does not see
        import safetensors.torch

        native_open = safetensors.torch.safe_open

        def noting_open(filename: Any, *arguments: Any, **options: Any) -> Any:
            opened.append(os.path.abspath(filename))
            return native_open(filename, *arguments, **options)

        safetensors.safe_open = safetensors.torch.safe_open = noting_open
    yield read
    imported = [getattr(sys.modules[name], "__dict__", {}).get("__file__") for name in set(sys.modules) - before]
    installed = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), *pipeline.__path__]
    ignored = [*installed, "/proc", "/sys", "/dev", "/etc"]
    for path in {Path(os.path.abspath(name)) for name in (*opened, *imported) if isinstance(name, str)}:
        if path.suffix != ".pyc" and path.is_file() and not any(map(path.is_relative_to, ignored)):
            read.add(path)


def _relative(path: Path, folder: Path) -> str:
    """Names a file from the module's folder, so that a project can move. Windows has no such name across drives."""
    return Path(os.path.relpath(path, folder) if path.drive == folder.drive else path).as_posix()
