"""`explain` names the product that a version number belongs to."""

import pytest

from pipeline.report import terminal
from pipeline.report.advice.evidence import Evidence


@pytest.mark.parametrize(
    ("backend", "version", "product"), [("tensorrt_rtx", "1.7", "TensorRT-RTX"), ("tensorrt", "10.16", "TensorRT")]
)
def test_the_heading_names_the_backend(capsys, backend, version, product):
    terminal.show_explanation(Evidence(label="run", backend=backend, tensorrt=version), [])
    assert f"run: {product} {version}" in capsys.readouterr().out
