"""Downloads, from a server that the test starts."""

import base64
import functools
import hashlib
import http.server
import shutil
import ssl
import subprocess
import threading
from pathlib import Path
from unittest.mock import create_autospec
from urllib.parse import quote

import pytest

from pipeline.cache.entries import Store
from pipeline.config.model import ModelSettings
from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.sources import model_file
from tests import support
from tests.cli.sweep.test_sweeps import launcher

SIGNED = "?a=1&sig=TOPSECRET"
LOGIN = "ann:TOP,SECRET/@TOPSECRET"


class Handler(http.server.SimpleHTTPRequestHandler):
    """Wants a whole signature, and the password for private/. With ?cut it promises more than it sends."""

    def do_GET(self):
        sent = self.headers["Authorization"]
        if self.path.startswith("/private/") and sent != f"Basic {base64.b64encode(LOGIN.encode()).decode()}":
            self.send_error(401)
        elif ("sig=" in self.path and not self.path.endswith(SIGNED)) or ("?public" in self.path and sent):
            self.send_error(403)
        elif self.path.endswith("?moved"):  # to another name for this server
            self.send_response(302)
            self.send_header("Location", f"https://localhost:{self.server.server_port}/net.onnx?public")
            self.end_headers()
        else:
            super().do_GET()

    def send_header(self, name, value):
        super().send_header(name, int(value) + 9 if name == "Content-Length" and "?cut" in self.path else value)

    def log_message(self, *arguments): ...


@pytest.fixture
def server(tmp_path, monkeypatch):
    if not shutil.which("openssl"):
        pytest.skip("openssl is needed to make a certificate")
    names = [
        "-subj",
        "/CN=localhost",
        "-addext",
        "subjectAltName=IP:127.0.0.1,DNS:localhost",
        "-keyout",
        "key.pem",
        "-out",
        "cert.pem",
    ]
    subprocess.run(
        ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *names], check=True, capture_output=True
    )
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("cert.pem", "key.pem")
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as host:
        host.socket = context.wrap_socket(host.socket, server_side=True)
        threading.Thread(target=host.serve_forever, daemon=True).start()
        yield f"https://127.0.0.1:{host.server_port}"
        host.shutdown()


def test_a_download_needs_its_checksum_and_is_then_cached(cli, server):
    digest = hashlib.sha256(support.conv_file(Path("my net.onnx")).read_bytes()).hexdigest()
    url = f"model.onnx={server}/my net.onnx?download=true"
    cli(url).refused("model.sha256")
    cli(url, f"model.sha256={'0' * 64}").refused(digest)
    cli(f"model.onnx={server}/absent.onnx", f"model.sha256={digest}").refused("404")
    cli(f"model.onnx={server}/my net.onnx?cut", f"model.sha256={digest}").refused("cut short")
    assert list(Path("engines/sources").iterdir()) == []
    assert cli(url, f"model.sha256={digest.upper()}", "stages=[parse]").ok()["parse"]["model"] == "my net"
    Path("my net.onnx").unlink()
    cli(url, f"model.sha256={digest}", "stages=[parse]").ok()


@pytest.mark.parametrize(
    ("source", "phrase"), [("http://127.0.0.1/m.onnx", "https://"), ("hf://owner/m.onnx", "hf://owner/repo/file")]
)
def test_other_addresses_are_refused(cli, source, phrase):
    cli(f"model.onnx={source}").refused(phrase)


def private_model(server):
    Path("private").mkdir()
    url = f"{server}/private/net.onnx".replace("://", f"://{quote(LOGIN, safe=':,')}@")
    return url, files.sha256_of(support.conv_file(Path("private/net.onnx")))


def leaks(*outcomes):
    """The files, the file names and the printed texts that hold the secret."""
    paths = [path for path in Path().rglob("*") if path.parts[0] != "conf"]
    texts = {path: path.name + (path.read_bytes().decode("latin-1") if path.is_file() else "") for path in paths}
    texts |= {outcome.out + outcome.err: outcome.out + outcome.err for outcome in outcomes}
    return [place for place, text in texts.items() if "SECRET" in text]


def test_a_password_is_used_and_is_written_nowhere(cli, server):
    url, digest = private_model(server)
    model, pin = f"model.onnx={url}", f"model.sha256={digest}"
    outcomes = [
        cli(model).refused("needs a checksum"),
        cli(model.replace("ann:", "bob:"), pin).refused("401"),
        cli(model.replace("https", "ftp"), pin).refused("cannot be fetched"),
        cli(f"engine={url}").refused("nothing at"),
        cli(f"model={url}").refused(),
        cli(url).refused("no command"),
        cli(model, pin, "stages=[build]", "export.to=dist", "+hydra.job.env_set.A=b").ok(),
        cli("status", model, pin, "stages=[build]", "export.to=dist").ok(),
        cli("-m", model, pin, "stages=[parse]", "batch=1,2").ok(),
        cli("cache", "list").ok(),
    ]
    assert outcomes[6].record["config"]["model"]["onnx"] == f"{server}/private/net.onnx"
    assert leaks(*outcomes) == []


def test_a_password_does_not_follow_a_redirect_to_another_host(server):
    url, digest = private_model(server)
    shutil.copy("private/net.onnx", ".")
    assert fetch(f"{url}?moved", digest)[1] == digest


@pytest.mark.slow
@pytest.mark.parametrize(("name", "in_yaml"), [("joblib", True), ("submitit", False)])
def test_a_password_and_a_signature_reach_the_server_and_no_file(cli, server, name, in_yaml):
    url, digest = private_model(server)
    url += SIGNED
    Path("conf/model").mkdir(parents=True)
    Path("conf/model/net.yaml").write_text(f"onnx: {url}", encoding="utf-8")
    model = "model=net" if in_yaml else f"model.onnx={url}"
    words = ["-m", "pipeline", "-m", model, f"model.sha256={digest}", "stages=[build]", "export.to=dist/${model.name}"]
    outcome = support.finish(support.start([*words, *launcher(name)], Path.cwd()))
    assert Path("dist/net/engine.plan").exists(), outcome.err
    assert leaks(outcome) == []


def fetch(source, pin=None):
    return model_file.fetch(ModelSettings(onnx=source, sha256=pin), Store(Path("engines")), lambda *update: None)


@pytest.fixture
def hub(monkeypatch, case_folder):
    """Stands in for the hub's client, with its real signature. Returns what was asked for."""
    import huggingface_hub

    asked = []

    def download(repository, name, *, revision, local_dir):
        asked.append((repository, revision, name))
        Path(local_dir, name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(case_folder / Path(name).name, Path(local_dir, name))

    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", create_autospec(huggingface_hub.hf_hub_download, side_effect=download)
    )
    return asked


def test_each_hub_name_has_a_download_of_its_own(hub):
    names = {
        "a-b/c": ("a-b/c", "main"),
        "a/b-c": ("a/b-c", "main"),
        "a/b@c": ("a/b", "c"),
        "a/b@refs/pr/3": ("a/b", "refs/pr/3"),
        "a/b@refs%2Fpr%2F4": ("a/b", "refs/pr/4"),
    }
    paths = [fetch(f"hf://{name}/onnx/external_data.onnx")[0] for name in (*names, *names)]
    files_of_each = ("onnx/external_data.onnx", "onnx/external_data.weights")
    assert hub == [(*where, file) for where in names.values() for file in files_of_each]
    assert len(set(paths)) == len(names)
    assert all(path.with_suffix(".weights").exists() for path in paths)


def test_an_export_is_stale_once_the_store_has_another_version_of_its_hub_model(cli, hub, monkeypatch):
    job = ("model.onnx=hf://a/b/external_data.onnx", "stages=[build]", "export.to=dist")
    cli(*job).ok()
    cli("status", *job).ok()
    shutil.rmtree("engines")
    cli("status", *job).ok()
    monkeypatch.setattr(shutil, "copy", lambda source, target: support.conv_file(target))
    fetch("hf://a/b/external_data.onnx")
    assert "another version" in cli("status", *job).out


def test_with_no_network_the_hubs_own_cache_serves(monkeypatch, case_folder):
    from huggingface_hub import constants

    repository = Path("hub/models--a--b").absolute()
    (snapshot := repository / "snapshots" / ("c" * 40) / "onnx").mkdir(parents=True)
    files.write_text(repository / "refs" / "main", "c" * 40)
    for name in ("external_data.onnx", "external_data.weights"):
        shutil.copy(case_folder / name, snapshot)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    path, _ = fetch("hf://a/b/onnx/external_data.onnx")
    assert path.with_suffix(".weights").read_bytes() == (case_folder / "external_data.weights").read_bytes()
    with pytest.raises(InputError, match="cannot download"):
        fetch("hf://a/b/onnx/other.onnx")


def test_a_pin_covers_the_weights_or_is_refused_with_the_right_value(case_folder):
    graph, weights = (
        files.sha256_of(Path(shutil.copy(case_folder / f"external_data.{end}", "."))) for end in ("onnx", "weights")
    )
    whole = hashlib.sha256(f"{graph}\n{weights}\n".encode()).hexdigest()
    assert fetch("external_data.onnx", whole)[1] == graph
    with pytest.raises(InputError, match=f"(?s)pins only the graph.*model.sha256={whole}"):
        fetch("external_data.onnx", graph)
    Path("external_data.weights").write_bytes(bytes(128))
    with pytest.raises(InputError, match="with its external weights"):
        fetch("external_data.onnx", whole)


def test_a_pin_beside_a_generator_is_refused(cli):
    cli("model=dual_input", f"model.sha256={'a' * 64}").refused("is generated")
