"""Lists the jobs that a command stands for, and each one's values, without running or writing anything."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.defaults_list import create_defaults_list
from hydra.core.default_element import ResultDefault
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep
from hydra.core.utils import JobRuntime
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import MISSING, DictConfig, OmegaConf

from pipeline.cli.compose import loader
from pipeline.core.errors import InputError
from pipeline.core.overrides import Values

MAX_JOBS = 10_000


class _WithoutHydra(CachingConfigRepository):
    """Leaves out the launcher, the logging and the rest of Hydra's own groups."""

    def load_config(self, config_path: str) -> ConfigResult | None:
        if (config := super().load_config(config_path)) and config.defaults_list:
            config.defaults_list = [
                default
                for default in config.defaults_list
                if not str(getattr(default, "group", "")).lstrip("/").startswith("hydra/")
            ]
        return config


class SweepPlan:
    """Lists the jobs of a sweep, and composes the config of each.

    Hydra takes a tenth of a second to compose a job. Most of that is the same for all, and is done once here.
    """

    def __init__(self, configs: ConfigLoaderImpl, config_name: str, config: DictConfig) -> None:
        """Prepares from `config`, which is the sweep's own, composed as a multirun."""
        self._configs, self._config_name, self._hydra = configs, config_name, config.hydra
        parser = OverridesParser.create(configs)
        self._parse = functools.cache(lambda text: parser.parse_overrides([text])[0])
        hydra_overrides = _unresolved(config.hydra.overrides.hydra)
        self._repository = _WithoutHydra(
            configs._parse_overrides_and_create_caching_repo(config_name, hydra_overrides)[1].delegate
        )
        self._loaded: dict[tuple[str | None, str | None], Values] = {}
        params: Any = OmegaConf.select(config, "hydra.sweeper.params") or {}
        self.command_line: list[str] = _unresolved(config.hydra.overrides.task)  # each job resolves it for itself
        self._override_texts = [*(f"{key}={value}" for key, value in params.items()), *self.command_line]

    @property
    def is_a_grid(self) -> bool:
        """Tells whether the jobs are known in advance, as with Hydra's basic sweeper.

        Other sweepers choose their jobs as they go.
        """
        return self._hydra.sweeper._target_.endswith(f".{BasicSweeper.__name__}")

    def _overrides(self) -> list[Override]:
        return list(
            {override.get_key_element(): override for override in map(self._parse, self._override_texts)}.values()
        )

    def swept_keys(self) -> tuple[str, ...]:
        """Returns the keys that the sweep varies."""
        return tuple(override.key_or_group for override in self._overrides() if override.is_sweep_override())

    def jobs(self) -> list[list[str]]:
        """Returns the overrides of each job of a grid, in the order of their numbers."""
        if (count := math.prod(map(_count, self._overrides()))) > MAX_JOBS:
            raise InputError(
                f"this sweep has {count:,} jobs, over the limit of {MAX_JOBS:,}.",
                "sweep over fewer values, or use a sweeper that samples them, such as Optuna's.",
            )
        return BasicSweeper.split_arguments(self._overrides(), None)[0]

    def values(self, overrides: Sequence[str]) -> Values:
        """Returns the resolved config of the job with these overrides."""
        with loader.hydra_errors():
            job_overrides = [override for override in map(self._parse, overrides) if not override.is_hydra_override()]
            defaults_list = create_defaults_list(
                self._repository, self._config_name, job_overrides, prepend_hydra=False, skip_missing=False
            )
            parts = map(self._load, defaults_list.defaults)
            config = OmegaConf.create(functools.reduce(_merged, parts, {}))
            OmegaConf.set_struct(config, True)
            self._configs._apply_overrides_to_config(defaults_list.config_overrides, config)
        return loader.plain_values(config)

    def _load(self, default: ResultDefault) -> Values:
        if (key := (default.config_path, default.package)) not in self._loaded:
            loaded = _unresolved(self._configs._load_single_config(default, self._repository).config)
            self._loaded[key] = {name: value for name, value in loaded.items() if name != "hydra"}
        return self._loaded[key]


def _merged(old: Any, new: Any) -> Any:
    """Merges plain values as OmegaConf does, which is slow on its own nodes."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {name: _merged(old[name], value) if name in old else value for name, value in new.items()}
    return old if new == MISSING else new


def _unresolved(node: Any) -> Any:
    return OmegaConf.to_container(node, resolve=False)


def _count(override: Override) -> int:
    if (
        isinstance(span := override._value, RangeSweep)
        and span.step
        and span.start is not None
        and span.stop is not None
    ):
        return max(0, math.ceil((span.stop - span.start) / span.step))
    return sum(1 for _ in override.sweep_string_iterator()) if override.is_discrete_sweep() else 1


def all_jobs(overrides: Sequence[str], config_dir: str | None, config_name: str = "config") -> list[Values]:
    """Returns the config of each job that these arguments stand for. A single run is a sweep of one job."""
    with loader.hydra_errors():
        configs = ConfigLoaderImpl(loader.search_path(config_dir, config_name))
        if not JobRuntime.instance().conf:
            JobRuntime().set("name", "pipeline")
        plan = SweepPlan(
            configs, config_name, configs.load_configuration(config_name, list(overrides), RunMode.MULTIRUN)
        )
        if not plan.is_a_grid:
            raise InputError(
                "this sweeper chooses its jobs as it goes, so they cannot be listed.", "use Hydra's basic sweeper."
            )
        return [plan.values(job) for job in plan.jobs()]
