import json
import zipfile
from pathlib import Path

import pytest

from pipeline.core.errors import InputError
from pipeline.core.record import stored
from tests import support

with zipfile.ZipFile(support.ROOT / "tests" / "released" / "format1.zip") as archive:
    RELEASED = {name: archive.read(name) for name in archive.namelist() if name.endswith("run.json")}


def within(old, new):
    if isinstance(old, dict):
        return all(key in new and within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(within, old, new))
    return old == new


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_record_is_written_again_with_nothing_lost(name):
    assert within(json.loads(RELEASED[name]), stored.as_json(stored.from_json(json.loads(RELEASED[name]), Path(name))))


def test_fields_from_a_later_release_do_not_stop_it_opening():
    data = json.loads(RELEASED["run/run.json"])
    data["later"] = data["stages"]["build"]["later"] = 1
    assert stored.from_json(data, Path("run.json")).build.facts.engine_bytes == data["stages"]["build"]["engine_bytes"]


def test_a_record_with_a_wrong_value_is_refused_by_that_field():
    data = json.loads(RELEASED["run/run.json"])
    data["stages"]["build"]["engine_bytes"] = "large"
    with pytest.raises(InputError, match=r"not a run record.*engine_bytes"):
        stored.from_json(data, Path("run.json"))
