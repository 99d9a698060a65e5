"""Lets Hydra read YAML as people save it: in any Unicode encoding or letter case, as .yml, with Windows paths."""

from __future__ import annotations

import itertools
import re
from pathlib import Path
from typing import Any

import yaml
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline.cli.compose.arguments import MAX_NESTING
from pipeline.cli.compose.locations import bundled_conf
from pipeline.config.parts import in_long_form
from pipeline.core import files, yaml_text
from pipeline.core.errors import InputError
from pipeline.core.units import MIB, format_size

MAX_FILE_BYTES = MIB
MAX_VALUES = 20_000
BASE = "pipeline_base"
_SUFFIXES = (".yaml", ".yml")
# A model's file may set these groups too. That part is served as a second, global config, right after the model's.
MODEL_GROUPS = ("verify", "calibration", "casting", "tuning", "gate", "lowering", "generation")
GROUPS_SUFFIX = "__groups"


class TextConfigSource(ConfigSource):
    """Serves the YAML files of one config folder to Hydra."""

    primary = "config"

    @staticmethod
    def scheme() -> str:
        return "text"

    def _file(self, config_path: str) -> Path | None:
        stem = re.sub(r"\.ya?ml$", "", config_path, flags=re.IGNORECASE).removesuffix(GROUPS_SUFFIX)
        candidates = (files.match_case(Path(self.path, stem + suffix)) for suffix in _SUFFIXES)
        return next((path for path in candidates if path.is_file()), None)

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        names: list[str] = []
        for path in Path(self.path, config_path).iterdir():
            self._list_add_result(names, f"{config_path}/{path.name}".lstrip("/"), path.name, results_filter)
        return sorted(set(names))

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._file(config_path)
        assert path
        text, config = read_yaml(path)
        _spell_out_parts(config)
        header = self._get_header_dict(_header_of(text))
        if config_path.startswith("experiment/") and header["package"] is None:
            header["package"] = "_global_"  # no setting is called `experiment`, so it can mean nothing else
        elif config_path.startswith("model/") and header["package"] is None:
            model_config, group_config = _split_groups(config, config_path)
            config = group_config if GROUPS_SUFFIX in config_path else model_config
        elif path.parent == Path(self.path) and path.stem.lower() == self.primary.lower() and BASE not in text:
            # A user's own main config need not know about our schema and groups.
            defaults = list(config.get("defaults", []))
            groups = {"model", "builder"}
            defaults = [
                {f"override /{key}" if key in groups else key: value for key, value in default.items()}
                if isinstance(default, DictConfig)
                else default
                for default in defaults
            ]
            config["defaults"] = [
                BASE,
                *([] if "_self_" in defaults else ["_self_"]),
                *sorted(defaults, key=lambda default: "override" in str(default)),
            ]
        return ConfigResult(self.provider, self.full_path(), config, header)


def _spell_out_parts(config: DictConfig) -> None:
    """Writes a part that is only a file's name as `{onnx: FILE}`, so that an override adds to it."""
    values: Any = OmegaConf.to_container(config, resolve=False)
    model = values.get("model")
    for key, group in (("parts", values), ("model.parts", model if isinstance(model, dict) else {})):
        if isinstance(entries := group.get("parts"), dict):
            OmegaConf.update(config, key, in_long_form(entries), merge=False)


def _header_of(text: str) -> str:
    """Returns the `# @package` lines above the first key. Hydra itself stops looking at a `---` or a plain comment."""
    above = itertools.takewhile(re.compile(r"\s*(#|%|---|$)").match, text.splitlines())
    return "\n".join(f"# {match[1]}" for line in above if (match := re.search(r"#\s*(@package\s+\S+)", line)))


def _split_groups(config: DictConfig, config_path: str) -> tuple[DictConfig, DictConfig]:
    """Splits a model's file into the model's own settings and those of other groups, such as `verify`."""
    names = [name for name in MODEL_GROUPS if name in config]
    groups = OmegaConf.masked_copy(config, names)
    for name in names:
        del config[name]
    if names:
        second = f"/{config_path.removesuffix('.yaml')}{GROUPS_SUFFIX}@_global_"
        config["defaults"] = [*config.get("defaults", ["_self_"]), second]
    return config, groups


def read_yaml(path: Path) -> tuple[str, DictConfig]:
    """Returns the text of a config file and its parsed content."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"'{path}' is over {format_size(MAX_FILE_BYTES)}.", "a config holds settings, not data.")
    with path.open(encoding="utf-8") if path.is_relative_to(bundled_conf()) else files.open_text(path) as file:
        text = file.read().replace("\u00a0", " ")
    try:
        _check_size(text := yaml_text.keep_backslashes(text), path)
        config = OmegaConf.create(text)
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError) as error:
        reason = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise InputError(
            f"'{path}' is not valid: {reason[:300]}", "write key: value pairs, indented with spaces."
        ) from error
    if not isinstance(config, DictConfig):
        raise InputError(f"'{path}' is a list.", "write key: value pairs.")
    return text, config


def _check_size(text: str, path: Path) -> None:
    """Counts values as they will be once aliases are expanded, without expanding them."""
    total = 0
    open_at: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    for event in yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_at.pop()
            sizes[anchor] = total - start
        elif isinstance(event, yaml.AliasEvent):
            total += MAX_VALUES if any(event.anchor == anchor for anchor, _ in open_at) else sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.NodeEvent):
            if isinstance(event, yaml.CollectionStartEvent):
                open_at.append((event.anchor, total))
            total += 1
        if total > MAX_VALUES or len(open_at) > MAX_NESTING:
            raise InputError(
                f"'{path}' has over {MAX_VALUES} values or {MAX_NESTING} levels of nesting.", "simplify it."
            )
