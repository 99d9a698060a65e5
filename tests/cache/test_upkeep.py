"""Pruning takes only what the pipeline wrote, and nothing that a job is using."""

import os
import time
from pathlib import Path

import pytest

from pipeline.cache import leases, maintenance
from pipeline.cache.cache_folder import CacheFolder
from pipeline.cache.entries import Store
from pipeline.core import files

pytestmark = pytest.mark.windows
STORE = Store(Path("engines"))


def entry(name):
    def make(folder):
        (folder / "file").write_text(name, encoding="utf-8")
        return {}

    return STORE.get_or_create("graphs", files.fingerprint(name), make)[0].folder


def put(*names):
    for path in map(STORE.root.joinpath, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"x")


def backdate():
    for path in STORE.root.rglob("*"):
        os.utime(path, (0, time.time() - 3 * 86400))


def prune(older_than_s=None, max_bytes=0):
    pruning = maintenance.to_prune(STORE, CacheFolder(STORE.root / "caches"), older_than_s, max_bytes)
    for item in pruning.to_remove:
        item.remove()
    return pruning.kept


def left():
    return {path.relative_to(STORE.root).as_posix() for path in STORE.root.rglob("*") if path.is_file()}


def test_a_users_files_stay_wherever_they_are():
    shared, later = entry("shared").name, entry("later")
    (later / "manifest.json").write_text('{"format": 2}', encoding="utf-8")
    put(
        "downloads/mine.onnx",
        "downloads/data/a.npy",
        "downloads/a-b/notes.txt",
        "graphs/mine/a.onnx",
        "plans/.tmp-notes",
    )
    put(f"graphs/{shared}/notes.txt", "caches/timing/x/mine.cache", "plans/a.unreadable-notes")
    before = left()
    put("plans/.tmp-0123456789ab/engine.plan")
    entry("ours")
    backdate()
    assert len(prune()) == 2
    assert left() == before


def test_what_is_unreadable_goes_even_within_the_limits():
    whole = entry("whole")
    (entry("damaged") / "manifest.json").write_bytes(b"{")
    (entry("headless") / "manifest.json").unlink()
    files.set_aside(entry("aside"))
    put(*(f"caches/timing/x/{'a' * 20}.{end}" for end in ("cache", "json")))
    backdate()
    prune(max_bytes=10**9)
    assert left() == {f"graphs/{whole.name}/{name}" for name in ("file", "manifest.json")}


def test_what_a_running_job_took_stays_until_it_ends():
    idle, taken = entry("idle"), entry("taken")
    backdate()
    with leases.held(STORE.root):
        STORE.get("graphs", taken.name)
        made = entry("made")
        assert prune() == ["2 that a running job may be using"]
        assert [folder.exists() for folder in (idle, taken, made)] == [False, True, True]
    prune()
    assert left() == set()


def test_a_killed_job_holds_nothing(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: 2**22 + 4)
        lease = leases.held(STORE.root)
        lease.__enter__()
    entry("made")
    prune()
    assert left() == set()
