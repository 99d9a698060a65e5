"""Overrides and YAML as people write them."""

import codecs
import re
from pathlib import Path

import hypothesis
import pytest
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from pipeline.cli.compose import loader
from pipeline.cli.compose.arguments import clean_overrides
from pipeline.cli.compose.config_source import read_yaml
from pipeline.config import options
from pipeline.config.settings import Settings
from pipeline.core import files, system
from pipeline.core.overrides import override
from pipeline.core.signature.shapes import ShapeRange
from pipeline.core.units import GIB, MIB, parse_size
from tests import support


def settings(*overrides, config_dir=None):
    return options.read(Settings, loader.resolve(clean_overrides(overrides, sweep=False), config_dir)[0])


def write(path, data):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data if isinstance(data, bytes) else data.encode())


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("3GiB", 3 * GIB),
        ("3G", 3 * GIB),
        ("3 gb", 3 * GIB),
        ("512MiB", 512 * MIB),
        (3000, 3000 * MIB),
        ("1.5g", 1536 * MIB),
        ("64B", 64),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


def test_a_models_own_defaults_apply_and_the_command_line_beats_them():
    write("conf/model/mine.yaml", "onnx: m.onnx\nprecision: fp16\nworkspace: 2G\ntiming_cache: mine.cache\n")
    own, overridden = settings("model=mine"), settings("model=mine", "precision=FP32", "timing_cache=null")
    assert (own.precision, own.workspace, own.timing_cache.name) == ("fp16", 2 * GIB, "mine.cache")
    assert (overridden.precision, overridden.workspace, overridden.timing_cache) == ("fp32", 2 * GIB, None)


def test_the_timing_cache_defaults_to_a_folder_in_the_store():
    assert settings("engines_dir=my.store").timing_cache == Path("my.store/caches").absolute()


def test_the_users_files_win_over_ours_and_config_dir_over_those():
    write("conf/model/yolov5.yaml", "onnx: here.onnx")
    write("other/model/yolov5.yaml", "onnx: there.onnx")
    assert settings("model=yolov5").model.onnx == "here.onnx"
    assert settings("model=yolov5", config_dir="other").model.onnx == "there.onnx"


def test_a_users_own_main_config_sets_defaults():
    write("conf/config.yaml", "defaults:\n  - model: superres\nprecision: fp16\nbenchmark: {streams: 2}\n")
    found = settings()
    assert (found.model.generator, found.precision, found.benchmark.streams) == ("superres", "fp16", 2)
    assert settings("model=yolov5", "builder=quick").builder.optimization_level == 0


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode(),
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.encode("cp1252"),
    ],
)
@pytest.mark.windows
def test_configs_saved_on_windows_work(encode):
    write(
        "conf/experiment/Mine.YML", encode('# @package _global_\nengines_dir: "new dossier\\tëst"\nprecision: FP16\n')
    )
    found = settings("experiment=mine")
    assert (found.engines_dir, found.precision) == (Path("new dossier", "tëst").absolute(), "fp16")


@pytest.mark.parametrize("name", ["my model (1).onnx", "модель.onnx", "a=b,c.onnx", "it's ~ok.onnx", "[x].onnx"])
@pytest.mark.windows
def test_paths_need_no_quoting_for_hydra(cli, name):
    support.conv_file(Path(name))
    assert Path(cli(f"model.onnx={name}", "stages=[parse]").ok()["parse"]["source"]).name == name


@pytest.mark.windows
def test_backslashes_and_letter_case_find_the_file(cli):
    Path("Models").mkdir()
    support.conv_file(Path("Models/Net.onnx"))
    cli(r"model.onnx=models\net.ONNX", "stages=[parse]").ok()


@pytest.mark.skipif(system.WINDOWS, reason="drive letters are real here")
def test_a_drive_letter_on_linux_is_explained(cli):
    cli(r"model.onnx=C:\models\net.onnx").refused("Windows drive", "relative path")


@pytest.mark.parametrize(
    "written",
    [
        "shapes=input:0:1x3",
        "shapes=[input:0:1x3]",
        r"model.profiles=[{input\:0:1x3}]",
        r"model.profiles=[{input\:0:{min:[1,3],opt:1x3,max:1X3}}]",
        r"model.profiles=[{min:{input\:0:1x3},opt:{input\:0:1x3},max:{input\:0:1x3}}]",
    ],
)
def test_ways_to_write_a_profile(written):
    found = settings(written)
    assert (found.shapes or found.model.profiles[0]) == {"input:0": ShapeRange((1, 3), (1, 3), (1, 3))}


@given(
    st.lists(
        st.text("ab01/\\'\" :,[]{}=$@é.", min_size=1).filter(lambda text: text == text.strip() and "\\$" not in text),
        max_size=3,
    )
)
@hypothesis.settings(max_examples=15)
@pytest.mark.windows
def test_overrides_that_we_print_read_back_unchanged(names):
    assert list(settings(override("casting.keep_nodes", names)).casting.keep_nodes) == names


@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        (["precison=fp16"], ["unknown key 'precison'", "did you mean 'precision'"]),
        (["optimization_level=3"], ["did you mean 'builder.optimization_level'"]),
        (["+builder.colour=red"], ["unknown key 'builder.colour'"]),
        (["model=yolo5"], ["no model 'yolo5'", "did you mean 'yolov5'"]),
        (["model=net.onnx"], ["model.onnx="]),
        (["precision=fp15"], ["fp16, bf16"]),
        (["precision=fp16,fp32"], ["add -m"]),
        (["workspace=lots"], ["3GiB"]),
        (["workspace=-1"], ["3GiB"]),
        (["batch=[8,4,1]"], ["rising order"]),
        (["batch=0"], ["positive"]),
        (["stages=[biuld]"], ["parse, build"]),
        (["builder.optimization_level=9"], ["from 0 to 5"]),
        (["shapes=a:1x4,b:1x4"], ["shapes=[a:1x4,b:1x4]"]),
        (["-m", "shapes=a:1x4,b:1x4"], ["shapes=[a:1x4,b:1x4]"]),
        (["shapes=1x3x8x8"], ["name:1x3x8x8"]),
        (["casting.keep_nodes=[é(1)]"], ["['é(1)']"]),
        (["batch=" + "[" * 500], ["levels deep"]),
        (["precision=${nothing}"], ["nothing"]),
        (["verify.data=nowhere.npy"], ["nothing at"]),
        (["--frobnicate"], ["--frobnicate"]),
        (["docter"], ["did you mean 'doctor'"]),
        (["net.onnx"], ["model.onnx=net.onnx"]),
        (["--config-dir", "nowhere"], ["does not exist"]),
        ([], ["no model was given"]),
    ],
)
def test_bad_overrides_are_refused_with_the_fix(cli, arguments, phrases):
    cli(*arguments).refused(*phrases)


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("onxx: m.onnx", "unknown key 'model.onxx'"),
        ("onnx: [", "not valid"),
        ("- onnx", "is a list"),
        ("profiles:\n\t- x", "not valid"),
        ("onnx: a\nonnx: b", "duplicate key"),
        ("profiles: " + "[" * 100 + "]" * 100, "levels of nesting"),
        ("a: &a [*a]", "20000 values"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9)), "20000 values"),
        ("#" * (2 * MIB), "over 1 MiB"),
    ],
    ids=lambda value: re.sub(r"\W", "", value[:12]),
)
def test_bad_yaml_is_refused_with_the_fix(cli, text, phrase):
    write("conf/model/bad.yaml", text)
    cli("model=bad").refused(phrase)


@pytest.mark.windows
def test_a_model_sets_its_own_defaults_for_other_groups_and_everything_else_wins():
    write("conf/model/base.yaml", "generator: yolov5\nverify: {seed: 3, batches: 2}\ngate: {size_margin: 0.5}\n")
    write("conf/model/mine.yaml", "defaults: [base, _self_]\nverify: {seed: 4}\ncasting: {keep_ops: [Conv]}\n")
    write("conf/experiment/e.yaml", "# @package _global_\nverify: {batches: 9}\n")
    found = settings("model=mine")
    assert (found.model.generator, found.verify.seed, found.verify.batches) == ("yolov5", 4, 2)
    assert (found.casting.keep_ops, found.gate.size_margin) == (("Conv",), 0.5)
    found = settings("model=mine", "experiment=e", "verify.seed=5")
    assert (found.verify.seed, found.verify.batches) == (5, 9)
    assert settings("model=yolov5").verify.seed == 0


def test_a_mistake_in_a_models_groups_names_its_file(cli):
    write("conf/model/mine.yaml", "generator: yolov5\nverify: {sead: 3}\n")
    cli("model=mine").refused("verify.sead", "model/mine.yaml")


@given(st.lists(st.text(st.sampled_from(list("a1e.${}\\\"' \t\n\x1b\x85é#:")), min_size=1, max_size=6), max_size=8))
@hypothesis.settings(max_examples=25)
@pytest.mark.windows
def test_a_saved_config_reads_back_whatever_the_names_hold(names):
    write("saved.yaml", files.as_yaml({"names": names}))
    assert OmegaConf.to_container(read_yaml(Path("saved.yaml"))[1], resolve=True) == {"names": names}


def test_only_backslashes_in_double_quoted_values_are_kept():
    write("a.yaml", 'a: "C:\\new\\"  # "not\\this"\nb: say "x\\n"\nc: "\\u00e9"\n')
    assert dict(read_yaml(Path("a.yaml"))[1]) == {"a": "C:\\new\\", "b": 'say "x\\n"', "c": "é"}
