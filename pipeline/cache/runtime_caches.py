"""Keeps the runtime cache of each TensorRT-RTX engine, which holds its compiled kernels.

They cannot be merged, so the best one is extended.

Unlike its engines, they do not load on the other OS.
"""

from __future__ import annotations

from pathlib import Path

from pipeline.cache.cache_folder import CacheOrigin
from pipeline.cache.timing_caches import folder_of

_COLD = "context"


def scope_of(plan_sha256: str) -> str:
    """Returns the name of the folder that holds an engine's runtime caches."""
    return plan_sha256[:20]


class RuntimeCache:
    """Finds the best runtime cache for one engine on this host, and stores the cache when it has grown."""

    def __init__(self, location: Path, plan_sha256: str, here: CacheOrigin) -> None:
        self.folder, self._scope, self._here = folder_of(location), scope_of(plan_sha256), here
        usable = [pair for pair in self.folder.usable("runtime", self._scope, here) if pair[0].origin.os == here.os]
        self.offered = usable[0][0] if usable else None
        self.data = usable[0][1] if usable else None

    @property
    def cold_s(self) -> float | None:
        """Returns how long creating a context took without any cache, if that is known."""
        return self.offered.cold_s.get(_COLD) if self.offered else None

    def save(self, data: bytes, *, taken: bool, context_s: float | None) -> Path | None:
        """Stores the cache if it has grown, in place of the one that it grew from."""
        if taken and self.data is not None and len(data) <= len(self.data):
            return None
        cold_s = self.cold_s if taken else context_s
        saved = self.folder.add("runtime", self._scope, data, self._here, cold_s={_COLD: cold_s} if cold_s else {})
        if self.offered and self.offered.origin.is_exact(self._here):
            self.folder.remove(self.offered) if taken else self.folder.set_aside(self.offered)
        return saved
