import pytest

from pipeline.cli.sweep import signed_urls
from pipeline.core.credentials import without_credentials


@pytest.mark.parametrize("login", ["ann:pw", "token", "ann@corp.com:p@w", "ann:p/w", "ann:p?w#", "ann:p w", ":12"])
@pytest.mark.parametrize("rest", ["host/m.onnx", "host:8443/a@v1/m.onnx", "[::1]/m.onnx"])
def test_credentials_are_taken_out_and_come_back_for_the_job(login, rest, monkeypatch):
    monkeypatch.setattr(signed_urls.os, "environ", {})
    url = f"https://{login}@{rest}"
    assert without_credentials(f"cannot read '{url}': ask me@corp") == f"cannot read 'https://{rest}': ask me@corp"
    concealed = signed_urls.conceal(url)
    assert login + "@" not in concealed
    assert signed_urls.conceal(concealed) == concealed
    assert signed_urls.reveal(concealed) == url


@pytest.mark.parametrize(
    "text", ["hf://a/b@main/m.onnx", "https://host:8443/a@b/m.onnx", "https://host?to=a@b", "C:/a@b/m.onnx"]
)
def test_other_uses_of_the_at_sign_stay(text):
    assert without_credentials(text) == text


def test_a_password_from_the_environment_stays_an_interpolation():
    url = "https://${oc.env:LOGIN}:${oc.env:PASSWORD}@host/m.onnx"
    assert signed_urls.conceal(url) == url
