"""The main command: one run, or a sweep."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra._internal.hydra import Hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from pipeline import runner
from pipeline.cli import arguments, compose
from pipeline.cli.locations import user_confs
from pipeline.report import terminal


def main(words: Sequence[str]) -> int:
    given = arguments.parse(words)
    try:
        with compose.hydra_errors():
            hydra = Hydra.create_main_hydra2("pipeline", compose.search_path(given.config_dir, given.config_name))
            if given.cfg:
                hydra.show_cfg(given.config_name, given.overrides, given.cfg, given.package, given.resolve)
                return 0
            if given.info:
                hydra.show_info(given.info, given.config_name, given.overrides)
                return 0
            # Asking costs a whole composition, and only a config from elsewhere can turn a run into a sweep.
            may_sweep = user_confs(given.config_dir) or any(
                item.startswith(("+", "hydra.mode")) for item in given.overrides
            )
            if given.multirun or (may_sweep and hydra.get_mode(given.config_name, given.overrides) == RunMode.MULTIRUN):
                from pipeline.cli import sweep

                return sweep.run(hydra, given.config_name, given.overrides)
            folder, record = hydra.run(
                given.config_name, _task, given.overrides, with_log_configuration=False
            ).return_value
    finally:
        GlobalHydra.instance().clear()
    terminal.show_run(record, folder)
    return record["exit_code"]


def _task(config: DictConfig) -> tuple[Path, dict[str, Any]]:
    folder = Path(HydraConfig.get().runtime.output_dir)
    with terminal.progress_bar() as progress:
        return folder, runner.run(compose.plain_values(config), folder, progress)
