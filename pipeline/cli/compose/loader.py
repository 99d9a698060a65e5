"""Sets Hydra up, and rewords its errors to give a cause and a fix.

`hydra.main` is not used: it puts the user's folder after ours, and prints its own errors with exit code 1.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from hydra import errors, version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobRuntime, setup_globals
from hydra.types import RunMode
from omegaconf import DictConfig, ListConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from pipeline.cli.compose.config_source import GROUPS_SUFFIX, TextConfigSource
from pipeline.cli.compose.locations import bundled_conf, user_confs
from pipeline.config import options
from pipeline.config.settings import Settings
from pipeline.core import files, system
from pipeline.core.credentials import without_credentials
from pipeline.core.errors import InputError, choices
from pipeline.core.overrides import quoted
from pipeline.core.system import shell_quote
from pipeline.core.units import GIB
from pipeline.sources.model_file import model_name_from_values

_JOB_BYTES = 2 * GIB


def job_slug(*, _root_: DictConfig) -> str:
    """Returns a job's override values in a form that is safe in a folder's name."""
    overrides: Any = OmegaConf.to_container(_root_.hydra.overrides.task)
    values = (override.partition("=")[2].strip("'").replace("\\", "/").rpartition("/")[2] for override in overrides)
    return files.slug("-".join(value.removesuffix(".onnx") for value in values), 40)


def parallel_jobs() -> int:
    """Returns how many jobs this host's cores and free memory allow at once."""
    import psutil

    return max(1, min(system.usable_cores(), psutil.virtual_memory().available // _JOB_BYTES))


def search_path(config_dir: str | None, config_name: str = "config") -> ConfigSearchPath:
    """Registers the schema and the resolvers with Hydra, and returns a search path with the user's folders first."""
    if not isinstance(version.getbase(), version.Version) or not version.base_at_least("1.2"):
        version.setbase("1.3")
    setup_globals()
    OmegaConf.register_new_resolver("job_slug", job_slug, replace=True)
    OmegaConf.register_new_resolver("parallel_jobs", parallel_jobs, replace=True)
    if "pipeline_schema.yaml" not in ConfigStore.instance().repo:  # building it takes a quarter of a composition
        ConfigStore.instance().store(name="pipeline_schema", node=options.schema(Settings), provider="pipeline")
    path = create_config_search_path(f"text://{bundled_conf()}")
    SourcesRegistry.instance().register(TextConfigSource)
    TextConfigSource.primary = re.sub(r"\.ya?ml$", "", config_name)
    for folder in user_confs(config_dir):
        path.prepend("user", f"text://{folder}", anchor=SearchPathQuery(provider="main"))
    return path


def plain_values(config: DictConfig) -> dict[str, Any]:
    """Returns the resolved config, without Hydra's own part."""
    with open_dict(config), hydra_errors():
        _keep_typed_defaults(config)
        config.pop("hydra", None)
        _name_the_model(config)
        values = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    assert isinstance(values, dict)
    return {str(key): value for key, value in values.items()}


def _keep_typed_defaults(config: DictConfig) -> None:
    """Adds to `model.keep_defaults` the keys that were typed, which a checkpoint could not tell from defaults."""
    if OmegaConf.select(config, "model.checkpoint", default=None):
        overrides: Any = OmegaConf.to_container(OmegaConf.select(config, "hydra.overrides.task") or ListConfig([]))
        typed = [override.partition("=")[0].lstrip("+") for override in overrides]
        if kept := [key for key in typed if key.startswith(("model.preprocess.", "verify.task"))]:
            listed = config.model.keep_defaults or []
            config.model.keep_defaults = sorted({*kept, *([listed] if isinstance(listed, str) else listed)})


def _name_the_model(config: DictConfig) -> None:
    """Sets `model.name` to the name that reports show, if export.to refers to it and it is not set."""
    node = OmegaConf.select(config, "export")
    if node and "${model.name}" in str(node) and config.model.name is None:
        config.model.name = model_name_from_values(config.model).replace("${", "\\${") or None


def resolve(overrides: Sequence[str], config_dir: str | None = None) -> tuple[dict[str, Any], str]:
    """Returns the resolved config and its run folder.

    No Hydra app is started, so a caller's own app is not disturbed.
    """
    with hydra_errors():
        loader = ConfigLoaderImpl(search_path(config_dir))
        if not JobRuntime.instance().conf:
            JobRuntime().set("name", "pipeline")
        config = loader.load_configuration("config", list(overrides), RunMode.RUN, from_shell=False)
        folder = without_credentials(str(config.hydra.run.dir))  # it may be named after the overrides
    return plain_values(config), folder


@contextlib.contextmanager
def hydra_errors() -> Iterator[None]:
    """Turns the errors of Hydra and OmegaConf inside the block into InputErrors."""
    try:
        yield
    except (errors.HydraException, OmegaConfBaseException, RecursionError) as error:
        raise _reworded(error) from error


def _checkpoint_hint(missing: str) -> str | None:
    """Returns the right override where `model=` was given a hub's name or a checkpoint's path."""
    group, _, name = missing.partition("/")
    name = re.sub(r"^(hf:/+|https:/+huggingface\.co/)", "", name)
    if group != "model":
        return None
    if name.lower().endswith((".pt", ".pt2")) or os.path.isfile(os.path.join(name, "config.json")):
        return f"give a checkpoint as {shell_quote(f'model.checkpoint={name}')}."
    return f"give a hub's model as model.checkpoint=hf://{name}." if name.count("/") == 1 else None


def _reworded(error: BaseException) -> InputError:
    causes = [error]
    while cause := causes[-1].__cause__ or causes[-1].__context__:
        causes.append(cause)
    if input_error := next((cause for cause in causes if isinstance(cause, InputError)), None):
        return input_error
    text = str(error).strip()
    if isinstance(error, errors.OverrideParseException):
        key, _, value = error.override.partition("=")
        is_list = value.startswith("[") and value.endswith("]") and not re.search(r"[\[{]", value[1:])
        fixed = f"[{','.join(map(quoted, value[1:-1].split(',')))}]" if is_list else quoted(value)
        return InputError(
            f"cannot read the override {error.override}: {text.splitlines()[0]}.",
            f"check its brackets, or quote the value: {shell_quote(f'{key}={fixed}')}",
        )
    if isinstance(error, errors.MissingConfigException):
        kind, _, name = (error.missing_cfg_file or "").rpartition("/")
        fix = choices(name, error.options) if error.options else "check the name and --config-dir."
        if name.lower().endswith(".onnx"):
            fix = "give a file as model.onnx=FILE."
        elif hint := _checkpoint_hint(error.missing_cfg_file or ""):
            kind, name, fix = "model", (error.missing_cfg_file or "").removeprefix("model/"), hint
        elif kind == "hydra/launcher":
            fix = f"pip install hydra-{name.partition('_')[0]}-launcher, or {fix}"
        return InputError(f"there is no {kind or 'config'} '{name}'.", fix)
    if ambiguous := re.match(r"Ambiguous value for argument '(.*?)=(.*)'", text):
        key, value = ambiguous.groups()
        return InputError(
            f"{key}={value} has a comma.",
            f"add -m to sweep over the values, or write a list: {shell_quote(f'{key}=[{value}]')}",
        )
    keys = [key for key, _ in options.walk(Settings)]
    unknown = re.match(r"Could not override '(.*?)'", text)
    full_key = (
        unknown[1]
        if unknown
        else next(
            (
                getattr(cause, "full_key", None)
                for cause in causes
                if "not in" in str(cause) and getattr(cause, "full_key", None)
            ),
            None,
        )
    )
    if full_key and full_key not in keys:
        group = full_key.rpartition(".")[0]
        siblings = [key for key in keys if key.rpartition(".")[0] == group]
        elsewhere = [key for key in keys if key.rpartition(".")[2] == full_key.rpartition(".")[2].lower()]
        where = re.match(r"In '(.*?)'", text)
        fix = f"did you mean '{elsewhere[0]}'?" if elsewhere else choices(full_key, siblings or keys)
        return InputError(
            f"unknown key '{full_key}'" + (f" in {where[1].removesuffix(GROUPS_SUFFIX)}.yaml." if where else "."), fix
        )
    lines = dict.fromkeys(str(cause).strip().splitlines()[0] for cause in causes if str(cause).strip())
    return InputError(f"bad config: {' '.join(lines)[:400]}", "`python -m pipeline --cfg job` shows every key.")
