"""Holds a job's config: its values as they were given, and the settings read from them."""

from __future__ import annotations

import copy
from operator import attrgetter

from pipeline.config import options
from pipeline.config.effects import Effect, effect_of
from pipeline.config.settings import Settings
from pipeline.core import files
from pipeline.core.overrides import Overrides, Values


def overrides_between(before: Settings, after: Settings) -> Overrides:
    """Returns the dotted overrides that turn one set of settings into another, for records and for users.

    Values are written as their types hold them. That suits words, numbers, flags and lists, but not sizes or shapes.
    """
    changed = (key for key, _ in options.walk(Settings) if attrgetter(key)(before) != attrgetter(key)(after))
    return {key: files.plain(attrgetter(key)(after)) for key in changed}


class Config:
    """Holds a job's plain values and the typed settings that were read from them."""

    def __init__(self, values: Values) -> None:
        self.values, self.settings = values, options.read(Settings, values)

    def changed(self, overrides: Overrides) -> Config:
        """Returns a copy with these overrides applied."""
        values = copy.deepcopy(self.values)
        for key, value in overrides.items():
            options.put(values, key, value)
        return Config(values)

    def as_experiment(self) -> str:
        """Returns the settings that differ from the defaults, as a file for conf/experiment/."""
        saved: Values = {}
        values = dict(options.flatten(Settings, self.values))
        for key, setting in options.walk(Settings):
            value = files.plain(values.get(key, setting.default))
            is_set = value != files.plain(setting.default) or setting.metadata["inherit"]
            if is_set and effect_of(key) is not Effect.HOST:
                options.put(saved, key, value)
        return f"# @package _global_\n{files.as_yaml(saved)}"
