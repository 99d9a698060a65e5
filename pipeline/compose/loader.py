"""Sets Hydra up, and words its errors as ours.

`hydra.main` is not used: it puts the user's folder after ours, and prints its own errors with exit code 1.
"""

from __future__ import annotations

import contextlib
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
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from pipeline.artifacts.model_file import name_in
from pipeline.compose.config_source import GROUPS_SUFFIX, TextConfigSource
from pipeline.compose.locations import bundled_conf, user_confs
from pipeline.config import options
from pipeline.config.settings import Settings
from pipeline.core import files, system
from pipeline.core.credentials import without_credentials
from pipeline.core.errors import InputError, choices
from pipeline.core.overrides import quoted
from pipeline.core.system import shell_quote
from pipeline.core.units import GIB

_JOB_BYTES = 2 * GIB


def job_slug(*, _root_: DictConfig) -> str:
    """A job's override values, fit for a folder's name."""
    overrides: Any = OmegaConf.to_container(_root_.hydra.overrides.task)
    values = (item.partition("=")[2].strip("'").replace("\\", "/").rpartition("/")[2] for item in overrides)
    return files.slug("-".join(value.removesuffix(".onnx") for value in values), 40)


def parallel_jobs() -> int:
    import psutil

    return max(1, min(system.usable_cores(), psutil.virtual_memory().available // _JOB_BYTES))


def search_path(config_dir: str | None, config_name: str = "config") -> ConfigSearchPath:
    if not isinstance(version.getbase(), version.Version) or not version.base_at_least("1.2"):
        version.setbase("1.3")
    setup_globals()
    OmegaConf.register_new_resolver("job_slug", job_slug, replace=True)
    OmegaConf.register_new_resolver("parallel_jobs", parallel_jobs, replace=True)
    ConfigStore.instance().store(name="pipeline_schema", node=options.schema(Settings), provider="pipeline")
    path = create_config_search_path(f"text://{bundled_conf()}")
    SourcesRegistry.instance().register(TextConfigSource)
    TextConfigSource.primary = re.sub(r"\.ya?ml$", "", config_name)
    for folder in user_confs(config_dir):
        path.prepend("user", f"text://{folder}", anchor=SearchPathQuery(provider="main"))
    return path


def plain_values(config: DictConfig) -> dict[str, Any]:
    """The resolved config, without Hydra's own part."""
    with open_dict(config), hydra_errors():
        config.pop("hydra", None)
        _name_the_model(config)
        values = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    assert isinstance(values, dict)
    return {str(key): value for key, value in values.items()}


def _name_the_model(config: DictConfig) -> None:
    """`${model.name}` in export.to is the name that reports show, even where none is set."""
    node = OmegaConf.select(config, "export")
    if node and "${model.name}" in str(node) and config.model.name is None:
        config.model.name = name_in(config.model).replace("${", "\\${") or None


def resolve(overrides: Sequence[str], config_dir: str | None = None) -> tuple[dict[str, Any], str]:
    """The resolved config and its run folder, without starting a Hydra app, so a caller's own is not disturbed."""
    with hydra_errors():
        loader = ConfigLoaderImpl(search_path(config_dir))
        if not JobRuntime.instance().conf:
            JobRuntime().set("name", "pipeline")
        config = loader.load_configuration("config", list(overrides), RunMode.RUN, from_shell=False)
        folder = without_credentials(str(config.hydra.run.dir))  # it may be named after the overrides
    return plain_values(config), folder


@contextlib.contextmanager
def hydra_errors() -> Iterator[None]:
    try:
        yield
    except (errors.HydraException, OmegaConfBaseException, RecursionError) as error:
        raise _reworded(error) from error


def _reworded(error: BaseException) -> InputError:
    causes = [error]
    while cause := causes[-1].__cause__ or causes[-1].__context__:
        causes.append(cause)
    if ours := next((item for item in causes if isinstance(item, InputError)), None):
        return ours
    text = str(error).strip()
    if isinstance(error, errors.OverrideParseException):
        key, _, value = error.override.partition("=")
        listed = value.startswith("[") and value.endswith("]") and not re.search(r"[\[{]", value[1:])
        fixed = f"[{','.join(map(quoted, value[1:-1].split(',')))}]" if listed else quoted(value)
        return InputError(
            f"cannot read the override {error.override}: {text.splitlines()[0]}.",
            f"check its brackets, or quote the value: {shell_quote(f'{key}={fixed}')}",
        )
    if isinstance(error, errors.MissingConfigException):
        kind, _, name = (error.missing_cfg_file or "").rpartition("/")
        fix = choices(name, error.options) if error.options else "check the name and --config-dir."
        if name.lower().endswith(".onnx"):
            fix = "give a file as model.onnx=FILE."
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
                getattr(item, "full_key", None)
                for item in causes
                if "not in" in str(item) and getattr(item, "full_key", None)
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
    lines = dict.fromkeys(str(item).strip().splitlines()[0] for item in causes if str(item).strip())
    return InputError(f"bad config: {' '.join(lines)[:400]}", "`python -m pipeline --cfg job` shows every key.")
