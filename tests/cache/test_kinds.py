import shutil
from pathlib import Path

from pipeline.cache.entries import Store
from pipeline.core import files


def test_list_check_and_prune_see_any_kind_but_not_a_users_copy(cli):
    store = Store(Path("engines"))
    folders = [
        store.get_or_create(kind, files.fingerprint(1), lambda folder: {})[0].folder for kind in ("framings", "novel")
    ]
    shutil.copytree("engines/novel", "engines/backup")
    listed = cli("cache", "list").ok().out
    assert ["framings" in listed, "novel" in listed, "backup" in listed] == [True, True, False]
    assert "All 2 are whole" in cli("cache", "check").ok().out
    cli("cache", "prune", "--max-size", "1B").ok()
    assert [folder.exists() for folder in folders] == [False, False]
    assert len(list(Path("engines/backup").iterdir())) == 1
