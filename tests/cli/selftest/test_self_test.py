import getpass
import platform
from pathlib import Path

import pytest

from pipeline.cli.selftest.report import anonymous
from tests import support

CLASSIC = {"classic": "10.16.1"}
slow = pytest.mark.slow


@pytest.fixture
def self_test(cli, tmp_path):
    def run(*options, env=None, code=0):
        outcome = cli("doctor", "--self-test", *options, env=env)
        assert outcome.code == code, outcome.out + outcome.err
        text = Path("self-test.json").read_text(encoding="utf-8")
        assert [word for word in (tmp_path.name, f'"{platform.node()}"', "01000100") if word in text] == []
        report = support.read_json("self-test.json")
        assert report["format"] == 1
        assert all(check["name"] in outcome.out for check in report["checks"])
        return [check["status"] for check in report["checks"]], report["checks"][-1]["detail"]

    return run


@slow
@pytest.mark.windows
def test_with_no_gpu_nothing_is_said_to_have_passed_and_one_file_is_left(self_test, monkeypatch):
    Path("project/conf").mkdir(parents=True)
    monkeypatch.chdir("project")
    Path("conf/config.yaml").write_text("not: [a config", encoding="utf-8")
    assert self_test()[0] == ["incomplete"] * 5
    assert sorted(path.name for path in Path().iterdir()) == ["conf", "self-test.json"]


@slow
def test_everything_passes_with_a_gpu(self_test, gpu_host):
    statuses, detail = self_test(env=gpu_host)
    assert (statuses, detail[:5]) == (["passed"] * 5, "used:")


@slow
def test_another_hosts_timing_cache_counts_as_used_only_if_nothing_is_timed(self_test, cli, conv, double):
    assert self_test("--save-bundle", "first.zip", env=double(**CLASSIC))[0] == ["passed"] * 5
    statuses, detail = self_test("--bundle", "first.zip", env=double(**CLASSIC, card=2))
    assert (statuses, "timed nothing" in detail) == (["passed"] * 6, True)
    statuses, detail = self_test("--bundle", "first.zip", env=double(**CLASSIC, gpu="Other", card=3), code=2)
    assert (statuses[-2:], "no cache in the bundle suits" in detail) == (["passed", "failed"], True)
    cli(conv, "stages=[build]", env=double(**CLASSIC)).ok()
    cli("cache", "export", "another model.zip").ok()
    assert "still had to time" in self_test("--bundle", "another model.zip", env=double(**CLASSIC), code=2)[1]


@slow
def test_a_wrong_engine_fails_every_check(self_test, double):
    assert self_test(env=double(gain=2), code=2)[0] == ["failed"] * 5


def test_a_file_of_the_users_is_not_overwritten_and_no_option_is_dropped(cli):
    Path("mine").write_text("{}", encoding="utf-8")
    cli("doctor", "--self-test", "--output", "mine").refused("not the result of a self-test")
    cli("doctor", "--self-test", "--save-bundle", "mine").refused("exists")
    cli("doctor", "--self-test", "--bundle", "missing.zip").refused("missing.zip")
    cli("doctor", "--bundle", "mine").refused("needs --self-test")
    assert Path("mine").read_text(encoding="utf-8") == "{}"


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        ("cannot load '/home/Ann Lee/a.plan': no", "cannot load '<path>': no"),
        (r'File "C:\Users\Ann Lee\x.py", line 3', 'File "<path>", line 3'),
        (r"\\nas\ann\lib.dll and /srv/acme/lib.so: missing", "<path> and <path> missing"),
        ("in /work dir/secret/x", "in <path>"),
        ("on ann-laptop by Ann, a planned run", "on <name> by <name>, a planned run"),
        ("GPU-01234567-89ab-cdef-0123-456789abcdef", "GPU-<uuid>"),
        ("I/O formats, 3 / 4", "I/O formats, 3 / 4"),
    ],
)
def test_messages_lose_what_is_private(monkeypatch, text, shared):
    monkeypatch.setattr(platform, "node", lambda: "ann-laptop")
    monkeypatch.setattr(getpass, "getuser", lambda: "ann")
    assert anonymous(text, "/work dir") == shared
