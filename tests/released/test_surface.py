"""The names, signatures, commands, keys and exit codes of commit fd410ff keep working. Things may be added."""

from pathlib import Path

import pytest
import yaml

import pipeline
from tests import support
from tests.released import surface

RELEASED = support.read_json(Path(__file__).with_name("fd410ff.json"))


def assert_takes_every_old_call(old, new):
    by_name = {parameter[0]: parameter for parameter in new}
    for position, (name, kind, default) in enumerate(old):
        assert by_name[name][1] == kind
        assert default in (None, by_name.pop(name)[2])
        assert kind == "KEYWORD_ONLY" or new[position][0] == name
    assert [name for name, kind, default in by_name.values() if default is None and "VAR" not in kind] == []


@pytest.mark.parametrize("name", RELEASED["names"])
def test_public_names_keep_their_members_and_signatures(name):
    assert name in pipeline.__all__
    now = surface.members(getattr(pipeline, name))
    for member, parameters in RELEASED["names"][name].items():
        assert (now[member] is None) == (parameters is None), member
        assert_takes_every_old_call(parameters or [], now[member] or [])


def test_errors_keep_their_exit_codes_and_their_base():
    for name, code in RELEASED["exit_codes"].items():
        error = getattr(pipeline, name)("what", "how")
        assert (error.exit_code, error.message, error.fix) == (code, "what", "how")
        assert isinstance(error, pipeline.PipelineError)


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_commands_keep_their_flags(command):
    assert set(RELEASED["commands"][command]) - set(surface.flags(command)) == set()


def test_every_key_is_there(cli):
    assert set(RELEASED["keys"]) - set(surface.keys(yaml.safe_load(cli("--cfg", "job").ok().out))) == set()


@pytest.mark.parametrize(
    "choice",
    [*(f"model={name}" for name in RELEASED["models"]), "builder=quick", "builder=thorough", "experiment=builtin"],
)
def test_shipped_configs_are_there(cli, choice):
    cli(choice, "--cfg", "job").ok()


def test_the_main_command_keeps_hydras_flags(cli):
    cli("-r", "-cd", ".", "-cn", "config", "-c", "job", "-p", "builder", "--resolve").ok()
    cli("--run", "--config-dir", ".", "--config-name", "config", "--cfg", "job", "--package", "builder").ok()
    assert cli("--version").ok().out.strip() == pipeline.__version__
