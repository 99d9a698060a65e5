"""Locates the store and the caches that a `cache` action works on."""

from __future__ import annotations

from pipeline.config.settings import Settings
from pipeline.store import timing_caches
from pipeline.store.entries import Store


class Places:
    """Holds the store, the cache folder and the single timing-cache file that the settings name."""

    def __init__(self, settings: Settings) -> None:
        location = settings.timing_cache
        self.settings = settings
        self.store = Store(settings.engines_dir)
        self.caches = timing_caches.folder_of(location) if location else None
        self.single = location if location and location.is_file() else None  # a timing_cache=FILE that exists
