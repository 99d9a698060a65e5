"""An export is replaced as a whole, wherever the writer dies."""

import itertools
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from pipeline.core import system
from pipeline.deploy import export_folder
from tests import support

pytestmark = pytest.mark.windows


@pytest.mark.parametrize("can_swap", [True, False])
def test_a_kill_at_any_line_leaves_the_old_export_or_the_new(can_swap, monkeypatch):
    """At each line, the disk is copied as a kill would leave it."""
    with zipfile.ZipFile(support.ROOT / "tests/released/format1.zip") as archive:
        archive.extractall(members=[name for name in archive.namelist() if name.startswith("export/")])
    Path("dist").mkdir()
    target, numbers = Path("export").rename("dist/net"), itertools.count()
    old, names = (target / "engine.plan").read_bytes(), sorted(path.name for path in target.iterdir())
    if not can_swap:
        monkeypatch.setattr(system, "exchange", lambda *folders: False)

    def trace(frame, event, argument):
        if frame.f_code.co_name not in ("_put_in_place", "_discard"):
            return None
        shutil.copytree("dist", f"kill{next(numbers)}")
        return trace

    with export_folder.replacing(target) as staged:
        shutil.copytree(target, staged, dirs_exist_ok=True)
        (staged / "engine.plan").write_bytes(b"new")
        earlier = sys.gettrace()
        sys.settrace(trace)
    sys.settrace(earlier)
    found = set()
    for folder in Path().glob("kill*"):
        export_folder.recover(folder / "net")
        assert [path.name for path in folder.iterdir()] == ["net"]
        assert sorted(path.name for path in (folder / "net").iterdir()) == names
        found.add((folder / "net/engine.plan").read_bytes())
    assert found == {old, b"new"}
