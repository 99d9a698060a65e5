"""Implements the main command, which starts one run or a sweep."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Sequence
from pathlib import Path

from hydra._internal.hydra import Hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from pipeline.cli import timed_run
from pipeline.cli.compose import arguments, loader
from pipeline.cli.compose.locations import user_confs
from pipeline.cli.sweep import signed_urls
from pipeline.core.credentials import without_credentials
from pipeline.core.record.run import RunRecord
from pipeline.report import terminal


def main(words: Sequence[str]) -> int:
    """Runs the command line's job or sweep, and returns the exit code."""
    command = arguments.parse(words)
    try:
        with loader.hydra_errors():
            hydra = Hydra.create_main_hydra2("pipeline", loader.search_path(command.config_dir, command.config_name))
            if command.cfg or command.info:
                with contextlib.redirect_stdout(io.StringIO()) as shown:
                    if command.cfg:
                        hydra.show_cfg(
                            command.config_name, command.overrides, command.cfg, command.package, command.resolve
                        )
                    else:
                        hydra.show_info(command.info, command.config_name, command.overrides)
                print(without_credentials(shown.getvalue()), end="")
                return 0
            # Asking costs a whole composition, and only a config from elsewhere can turn a run into a sweep.
            may_sweep = user_confs(command.config_dir) or any(
                override.startswith(("+", "hydra.mode")) for override in command.overrides
            )
            if command.multirun or (
                may_sweep and hydra.get_mode(command.config_name, command.overrides) == RunMode.MULTIRUN
            ):
                from pipeline.cli.sweep import launch

                return launch.run(hydra, command.config_name, command.overrides)
            folder, record = _run_once(hydra, command.config_name, command.overrides)
    finally:
        GlobalHydra.instance().clear()
    terminal.show_run(record, folder)
    return record.exit_code


def _run_once(hydra: Hydra, config_name: str, overrides: list[str]) -> tuple[Path, RunRecord]:
    config = hydra.compose_config(config_name, overrides, RunMode.RUN)
    hydra_config = config.hydra
    if hydra_config.callbacks or hydra_config.job.chdir or hydra_config.job.env_set or "${hydra:" in str(config):
        hydra.config_loader = signed_urls.ConcealingLoader(hydra.config_loader.get_search_path())
        return hydra.run(config_name, _task, overrides, with_log_configuration=False).return_value
    # With none of those, all that Hydra's job would add is copying and saving its own config, which is slow.
    return _run(config, Path(os.path.abspath(without_credentials(str(hydra_config.run.dir)))))


def _task(config: DictConfig) -> tuple[Path, RunRecord]:
    return _run(config, Path(HydraConfig.get().runtime.output_dir))


def _run(config: DictConfig, folder: Path) -> tuple[Path, RunRecord]:
    with terminal.progress_bar() as progress:
        return folder, timed_run.run(signed_urls.reveal(loader.plain_values(config)), folder, progress)
