"""Stored things survive rivals and kills, travel in bundles, and can be pruned."""

import dataclasses
import errno
import hashlib
import json
import os
import random
import re
import shutil
import signal
import time
import zipfile
from pathlib import Path

import pytest

from pipeline.cache import selection
from pipeline.cache.cache_folder import CacheFolder
from pipeline.cache.entries import Store
from pipeline.cache.timing_caches import TimingCaches
from pipeline.core import system
from tests import support
from tests.cache import writer
from tests.cache.writer import HERE

PLACES = pytest.mark.parametrize("place", ["folder", "single.cache"])


def start_writer(*arguments):
    return support.start(["-m", "tests.cache.writer", *arguments], Path.cwd())


def snapshot(folder="engines"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@PLACES
@pytest.mark.windows
def test_sixteen_concurrent_writers_lose_nothing(place, tmp_path):
    outcomes = [
        support.finish(item, tmp_path).ok() for item in [start_writer(place, f"w{number}", 5) for number in range(16)]
    ]
    stored = {entry for outcome in outcomes for entry in outcome.out.split()}
    assert len(stored) == 80
    assert writer.entries(tmp_path / place) == stored
    writer.write(tmp_path / place, "last")
    assert writer.entries(tmp_path / place) == stored | {"last"}
    assert len(CacheFolder(tmp_path / "folder").find()) == (place == "folder")


@PLACES
@pytest.mark.slow
def test_a_hundred_kills_in_the_write_path_lose_nothing_and_leave_nothing_to_misread(place, tmp_path):
    location, store, rng = tmp_path / place, Store(tmp_path / "store"), random.Random(0)
    writer.write(location, "first")
    lines = int(support.finish(start_writer(place, "count", 1, -1), tmp_path).ok().out)
    for kill in range(100):
        before = writer.entries(location)
        assert support.finish(start_writer(place, f"k{kill}", 1, rng.randint(1, lines))).code == 9
        assert before <= writer.entries(location) <= before | {f"k{kill}-0"}
        if entry := store.get("plans", f"k{kill}-0"):
            assert (entry.folder / "engine.plan").read_bytes() == f"k{kill}-0".encode()
    assert 2 < len(writer.entries(location)) < 102
    assert (store.damaged, list(tmp_path.rglob("*.unreadable-*"))) == ([], [])


WRITE_WITHOUT_WAITING = """
import functools, pathlib, sys, filelock
from tests.cache import writer
if sys.platform == "win32":
    filelock.FileLock = functools.partial(filelock.FileLock, timeout=0)
else:
    import fcntl
    fcntl.LOCK_EX |= fcntl.LOCK_NB
writer.write(pathlib.Path("single.cache").absolute(), "ours")
"""


def test_the_lock_is_the_one_that_polygraphy_takes(tmp_path):
    util = pytest.importorskip("polygraphy.util")
    with util.LockFile("single.cache"):
        refused = support.python("-c", WRITE_WITHOUT_WAITING)
        assert refused.code == 1 and ("BlockingIOError" in refused.err or "Timeout" in refused.err)
        assert not Path("single.cache").exists()
        Path("single.cache").write_bytes(b'["theirs"]')
    support.python("-c", WRITE_WITHOUT_WAITING).ok()
    assert b"theirs" in Path("single.cache").read_bytes()


def test_the_exact_match_comes_first_then_another_card_then_the_other_os(tmp_path):
    origins = {
        "windows": {"os": "windows"},
        "card": {"gpu_uuid": "other"},
        "exact": {"host": "renamed"},
        "model": {"gpu": "Other", "gpu_uuid": "other"},
        "architecture": {"compute_capability": "8.9"},
        "version": {"tensorrt": "10.9.0"},
    }
    for name, change in origins.items():
        TimingCaches(tmp_path, dataclasses.replace(HERE, **change)).save(name.encode(), None, {}, [], writer.merge)
    assert [offer.data for offer in TimingCaches(tmp_path, HERE).offers()] == [b"exact", b"card", b"windows"]


def test_a_half_synced_cache_is_waited_for_and_a_corrupt_one_is_set_aside(tmp_path):
    path = TimingCaches(tmp_path, HERE).save(b"whole", None, {}, [], writer.merge)
    path.write_bytes(b"wh")
    assert (TimingCaches(tmp_path, HERE).offers(), path.exists()) == ([], True)
    path.write_bytes(b"wrong")
    assert (TimingCaches(tmp_path, HERE).offers(), path.exists()) == ([], False)
    assert [item.read_bytes() for item in path.parent.glob("*.cache.unreadable-*")] == [b"wrong"]


def test_an_entry_from_a_later_release_is_refused_and_left_alone(cli, conv):
    manifest = Path(cli(conv, "stages=[build]").ok()["build"]["engine"]).with_name("manifest.json")
    manifest.write_text('{"format": 2}', encoding="utf-8")
    cli(conv, "stages=[build]").refused("format 2", "upgrade")
    assert manifest.exists()


@pytest.fixture
def bundle(cli, conv):
    cli(conv, "precision=fp16", "engines_dir=far").ok()
    CacheFolder(Path("far/caches")).add("runtime", "engine", b"kernels", HERE)
    writer.write(Path("far/caches").absolute(), "timing")
    assert (
        "engines: 1, graphs: 1, timing caches: 1, runtime caches: 1"
        in cli("cache", "export", "b.zip", "engines_dir=far").ok().out
    )
    return Path("b.zip")


@pytest.mark.windows
def test_a_bundle_brings_engines_verdicts_and_caches(cli, conv, bundle):
    cli("cache", "import", bundle).ok()
    assert "nothing new" in cli("cache", "import", bundle).ok().out
    engine = cli(conv, "precision=fp16", "stages=[build]").ok()["build"]
    assert engine["reused"]
    assert writer.entries(Path("engines/caches")) == {"timing"}
    assert (
        json.loads(cli("cache", "show", Path(engine["engine"]).parent.name[:12]).out)["verdicts"][0]["graph"]
        == "passed"
    )


def rezip(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in change(members).items():
            archive.writestr(name, data)


@pytest.mark.parametrize(
    "name",
    ["../out", "plans/../../out", "/plans/a/b", "plans/a/..", "C:/a/b", "plans/a/b:c", "plans/a/nul", "other/a/b"],
)
def test_a_bundle_with_a_path_outside_the_store_changes_nothing(cli, name):
    with zipfile.ZipFile("b.zip", "w") as archive:
        archive.writestr(name, b"x")
    cli("cache", "import", "b.zip").refused("not a place in the store")
    assert not Path("engines").exists()


def test_a_damaged_oversized_or_newer_bundle_changes_nothing(cli, bundle):
    whole = bundle.read_bytes()
    cli("cache", "import", bundle, "--max-size", "1KiB").refused("over the limit")
    for change, words in [
        (lambda found: {name: data + b" " * name.endswith(".cache") for name, data in found.items()}, "checksum"),
        (lambda found: {name: data for name, data in found.items() if not name.endswith(".plan")}, "not those"),
        (lambda found: found | {"bundle.json": b'{"format": 2}'}, "upgrade"),
        (lambda found: found | {"bundle.json": b"{"}, "not a whole bundle"),
    ]:
        bundle.write_bytes(whole)
        rezip(bundle, change)
        cli("cache", "import", bundle).refused(words)
    bundle.write_bytes(whole[: len(whole) // 2])
    cli("cache", "import", bundle).refused("neither a whole bundle")
    assert not Path("engines").exists()


def resealed(change):
    """Alters the engine's manifest, with the index made to agree, as if the store was already so."""

    def rewrite(members):
        (name,) = [name for name in members if name.startswith("plans/") and name.endswith("manifest.json")]
        data, index = change(members[name]), json.loads(members["bundle.json"])
        index["files"][name] = {"sha256": hashlib.sha256(data).hexdigest(), "size": len(data)}
        return members | {name: data, "bundle.json": json.dumps(index)}

    return rewrite


def test_a_bundle_with_an_altered_manifest_key_or_on_a_full_disk_changes_nothing(cli, bundle, monkeypatch):
    whole = bundle.read_bytes()
    for key in (b'"about"', b'"tensorrt"', b'"engine.plan"'):
        for checksum in (b'"data_checksum"', b'"unknown"'):  # an earlier release wrote none
            bundle.write_bytes(whole)
            rezip(
                bundle, resealed(lambda data, a=key, b=checksum: data.replace(a, b'"x"').replace(b'"data_checksum"', b))
            )
            cli("cache", "import", bundle).refused("its manifest is damaged")
    bundle.write_bytes(whole)

    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "copyfileobj", full)
    cli("cache", "import", bundle).refused("the disk is full", "pipeline-")
    assert not Path("engines").exists()


@pytest.mark.windows
def test_an_import_that_is_stopped_leaves_whole_entries_and_can_be_repeated(cli, bundle, monkeypatch):
    publish = Store.publish

    def stopped(store, folder, kind, key):
        if kind == "graphs":
            signal.raise_signal(signal.SIGTERM)
        publish(store, folder, kind, key)

    with monkeypatch.context() as patch:
        patch.setattr(Store, "publish", stopped)
        assert cli("cache", "import", bundle).code == 130
    assert [*Path().glob("pipeline-????????"), *Path("engines").rglob(".tmp-*")] == []
    cli("cache", "check").ok()
    assert "Imported graphs: 1" in cli("cache", "import", bundle).ok().out


def test_a_bundle_can_be_cut_down_to_a_model_a_gpu_or_an_experiment(cli, conv):
    for name, target in (("a", "8.6"), ("a", "8.9"), ("b", "12.0")):
        cli(conv, "stages=[build]", f"model.name={name}", f"builder.compute_capabilities=[{target}]").ok()
    Path("conf/experiment").mkdir(parents=True)
    params = "{model.name: 'a,b', builder.compute_capabilities: '[8.9],[12.0]'}"
    Path("conf/experiment/app.yaml").write_text(
        f"# @package _global_\nhydra: {{sweeper: {{params: {params}}}}}", "utf-8"
    )
    for words, count in [("--model A", 2), ("model.name=b", 1), ("--gpu sm89 --gpu 12.0", 2), ("experiment=app", 2)]:
        assert f"engines: {count}, graphs: 1" in cli("cache", "export", "b.zip", *words.split()).ok().out
    cli("cache", "export", "b.zip", "--model", "b", "--gpu", "8.6").refused("nothing to export")
    assert re.search(r"b, native, tensorrt_rtx [\d.]+, unverified +12.0 +any", cli("cache", "list").out)
    assert [selection.is_gpu([name], "NVIDIA A100-SXM4 (8.0)") for name in ("a100", "A10", "80")] == [True, False, True]


def test_export_does_not_write_over_another_file(cli, conv):
    cli("cache", "export", "conv.onnx").refused("is not a bundle")
    zipfile.ZipFile("photos.zip", "w").close()
    cli("cache", "export", "photos.zip").refused("is not a bundle")


@pytest.mark.windows
def test_prune_goes_by_last_use_and_touches_nothing_of_the_users(cli, conv):
    old, new = (Path(cli(conv, "stages=[build]", f"batch={size}").ok()["build"]["engine"]) for size in (1, 2))
    os.utime(old.with_name("manifest.json"), (0, time.time() - 40 * 86400))
    Path("engines/mine.plan").write_bytes(b"keep")
    before = snapshot()
    cli("cache", "prune").refused("needs a limit")
    assert "Would remove 1 of" in cli("cache", "prune", "--older-than", "30d", "--dry-run").out
    assert snapshot() == before
    cli("cache", "prune", "--older-than", "30d").ok()
    assert (old.exists(), new.exists()) == (False, True)
    cli("cache", "prune", "--max-size", "0").ok()
    assert list(snapshot()) == [Path("engines/mine.plan")]


@pytest.mark.skipif(system.WINDOWS, reason="making a link needs a privilege here")
def test_a_linked_cache_file_stays_a_link(tmp_path):
    writer.write(tmp_path / "real.cache", "a")
    (tmp_path / "link.cache").symlink_to("real.cache")
    writer.write(tmp_path / "link.cache", "b")
    assert (json.loads((tmp_path / "real.cache").read_bytes()), (tmp_path / "link.cache").is_symlink()) == (
        ["a", "b"],
        True,
    )
