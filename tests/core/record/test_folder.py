"""A run deletes or overwrites only what an earlier run wrote."""

import zipfile
from pathlib import Path

import numpy as np
import pytest

from pipeline.cli.main import main
from pipeline.core.errors import InputError
from pipeline.core.record.folder import RunFolder
from tests import support

pytestmark = pytest.mark.windows


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "name", ["summary.md", "config.yaml", "profile.json", "run.json", "conf/experiment/tuned.yaml"]
)
@pytest.mark.parametrize("used", [False, True])
def test_a_users_file_is_refused_before_anything_is_touched(name, used):
    folder = RunFolder(Path("out"))
    if used:
        folder.write("costs.json", b"{}")
    Path("out", name).parent.mkdir(parents=True, exist_ok=True)
    Path("out", name).write_text("mine", encoding="utf-8")
    before = contents("out")
    with pytest.raises(InputError, match="not written by a run"):
        folder.clear({})
    assert contents("out") == before


def test_our_results_go_and_other_files_stay_but_an_edited_one_is_the_users():
    folder = RunFolder(Path("out"))
    folder.write("costs.json", b"{}")
    Path("out/notes.txt").write_bytes(b"mine")
    folder.clear({})
    assert list(contents("out")) == [Path("out/notes.txt")]
    folder.write("config.yaml", b"a: 1")
    Path("out/config.yaml").write_bytes(b"a: 2")
    with pytest.raises(InputError, match="changed since"):
        folder.clear({})


def test_a_folder_of_the_first_release_can_be_used_again_but_not_a_summary_that_it_did_not_write():
    with zipfile.ZipFile(support.ROOT / "tests" / "released" / "format1.zip") as archive:
        archive.extractall()
    Path("run/summary.md").write_bytes(b"mine")
    with pytest.raises(InputError, match=r"summary\.md"):
        RunFolder(Path("run")).clear({})
    Path("run/summary.md").unlink()
    RunFolder(Path("run")).clear({})
    assert contents("run") == {}


def test_a_run_keeps_the_ranges_that_it_reads_from_its_own_folder(conv):
    np.save("data.npy", np.random.default_rng(0).random((8, 3, 8, 8), np.float32))
    common = [conv, "precision=int8", "stages=[build]", "hydra.run.dir=again"]
    assert main([*common, "calibration.data=data.npy"]) == 0
    ranges = Path("again/ranges.json").read_bytes()
    for _ in range(2):
        assert main([*common, "calibration.ranges=again/ranges.json"]) == 0
    assert Path("again/ranges.json").read_bytes() == ranges
    assert main([conv, "stages=[parse]", "hydra.run.dir=again"]) == 0
    assert not Path("again/ranges.json").exists()


def test_one_job_of_a_sweep_whose_folder_is_refused_fails_alone(conv):
    Path("out/1").mkdir(parents=True)
    Path("out/1/summary.md").write_bytes(b"mine")
    sweep = ["hydra.sweep.dir=out", "hydra.sweep.subdir=${hydra.job.num}"]
    assert main(["-m", conv, "precision=fp16,tf32", "stages=[parse]", *sweep]) == 2
    assert [job["status"] for job in support.read_json("out/summary.json")["jobs"]] == ["passed", "failed"]
    assert Path("out/1/summary.md").read_bytes() == b"mine"
