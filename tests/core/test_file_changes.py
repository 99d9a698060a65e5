"""Data that changes during a run, and data that does not."""

import os
import time
from pathlib import Path

import numpy as np
import pytest

from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.data import data_files
from pipeline.data.user_data import UserData

pytestmark = pytest.mark.windows


def folder(age_s):
    Path("d").mkdir()
    for name in "ab":
        np.save(f"d/{name}.npy", np.zeros(4))
        os.utime(f"d/{name}.npy", (time.time() - age_s,) * 2)
    return Path("d")


@pytest.mark.parametrize("age_s", [0, 3600])
@pytest.mark.parametrize("change", [lambda: np.save("d/a.npy", np.ones(4)), lambda: os.remove("d/a.npy")])
def test_a_file_that_is_rewritten_or_removed_stops_the_run(age_s, change):
    data = UserData.at(folder(age_s))
    change()
    with pytest.raises(InputError, match="'d' changed during the run"):
        data.change_guard.confirm()


def test_a_file_that_is_touched_or_added_does_not():
    data = UserData.at(folder(3600))
    os.utime("d/a.npy")
    np.save("d/c.npy", np.ones(4))
    data.change_guard.confirm()
    assert {file.name for file in data.listing.shuffled(0)} == {"a.npy", "b.npy"}
    assert UserData.at(Path("d")).digest != data.digest


@pytest.mark.parametrize(("age_s", "readings"), [(3600, 1), (0, 2)])
def test_data_is_read_once_unless_it_was_just_written(monkeypatch, age_s, readings):
    path, read, real = folder(age_s), [], files.sha256_of
    written_ns = Path("d/b.npy").stat().st_mtime_ns
    monkeypatch.setattr(time, "time_ns", lambda: written_ns + age_s * 10**9)
    monkeypatch.setattr(files, "sha256_of", lambda file: read.append(file.name) or real(file))
    data = UserData.at(path)
    for _ in range(3):
        data.change_guard.confirm()
    assert read == ["a.npy", "b.npy"] * readings


@pytest.mark.parametrize("path", ["d", "."])
def test_labels_among_the_inputs_are_left_out(path):
    folder(0)
    assert UserData.at(Path(path), without=Path("d/b.npy")).listing.files == [Path("d/a.npy")]


def test_a_run_lists_its_calibration_data_once(cli, conv, monkeypatch):
    np.save("data.npy", np.random.default_rng(0).random((8, 3, 8, 8), np.float32))
    listed, real = [], data_files.find
    monkeypatch.setattr(data_files, "find", lambda path, without=None: listed.append(path.name) or real(path, without))
    cli(conv, "precision=int8", "calibration.data=data.npy", "stages=[build]").ok()
    assert listed == ["data.npy"]
