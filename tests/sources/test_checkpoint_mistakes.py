"""A checkpoint that is misnamed, or cannot be used, gets one clear error before any weights are downloaded."""

from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest

from pipeline import runner
from pipeline.cli.compose import loader
from pipeline.core.errors import InputError
from pipeline.sources.checkpoints import checkpoint, conversion

REPOSITORIES = {
    "acme/encoder": ["config.json", "model.safetensors"],
    "acme/graphs": ["config.json", "onnx/model.onnx", "onnx/model_fp16.onnx"],
    "acme/pickled": ["best.pt"],
}


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    def model_info(self, repository, **options):
        if repository == "acme/offline":
            raise ConnectionError("no route")
        if repository not in REPOSITORIES:
            error = OSError("404")
            error.response = SimpleNamespace(status_code=404)
            raise error
        return SimpleNamespace(sha="0" * 40, siblings=[SimpleNamespace(rfilename=n) for n in REPOSITORIES[repository]])

    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", model_info)
    for download in ("snapshot_download", "hf_hub_download"):
        monkeypatch.setattr(huggingface_hub, download, lambda *_, **__: pytest.fail("it downloaded"))
    Path("saved").mkdir()
    Path("saved/config.json").write_text('{"model_type": "bert"}', encoding="utf-8")
    Path("saved/model.safetensors").write_bytes(b"weights")
    Path("state.pth").write_bytes(b"weights")


def refusal(*overrides):
    try:
        record = runner.run(loader.resolve(overrides)[0], Path("run").absolute())
    except InputError as error:
        return str(error)
    assert record.exit_code == 2
    return f"{record.error.message} {record.error.fix}"


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ("model=acme/encoder", "model.checkpoint=hf://acme/encoder"),
        ("model=hf://acme/encoder", "model.checkpoint=hf://acme/encoder"),
        ("model.onnx=acme/encoder", "model.checkpoint=hf://acme/encoder"),
        ("model.onnx=hf://acme/encoder", "model.checkpoint=hf://acme/encoder"),
        ("model.onnx=hf://acme/encoder/model.safetensors", "model.checkpoint=hf://acme/encoder,"),
        ("model.onnx=hf://acme/graphs", "onnx/model_fp16.onnx"),
        ("model.onnx=saved", "model.checkpoint="),
        ("model.onnx=state.pth", "model.weights="),
        ("model.checkpoint=acme/encoder", "model.checkpoint=hf://acme/encoder"),
        ("model.checkpoint=hf://acme/graphs", "model.onnx=hf://acme/graphs/onnx/model.onnx"),
        ("model.checkpoint=hf://acme/pickled", "own local path"),
        ("model.checkpoint=hf://acme/pickled/best.pt", "can run code"),
        ("model.checkpoint=hf://acme/absent", "does not exist"),
        ("model.checkpoint=hf://acme/offline", "check the network"),
        ("model.checkpoint=state.pth", "model.module="),
        ("model.weights=state.pth", "model.module="),
        ("model.module=net.py", "FILE.py:FUNCTION"),
    ],
)
def test_the_error_gives_the_right_command(override, advice):
    assert advice in refusal(override)


def test_the_extra_is_named_when_torch_is_missing(monkeypatch):
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: version("not-installed" if name == "torch" else name))
    conversion._versions.cache_clear()
    assert "[torch]" in refusal("model.checkpoint=saved")


def test_code_in_a_checkpoint_is_refused_and_never_downloaded():
    Path("saved/modules.json").write_text('[{"type": "custom.Pooling"}]', encoding="utf-8")
    assert "never run" in refusal("model.checkpoint=saved")
    names = [
        "config.json",
        "model.safetensors",
        "pytorch_model.bin",
        "custom.py",
        "1_Pooling/config.json",
        "onnx/a.json",
    ]
    assert checkpoint.needed_files(names, "x") == ["1_Pooling/config.json", "config.json", "model.safetensors"]
