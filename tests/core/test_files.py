from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.core import files

WORDS = ["modèle", "größe", "café", "Ünï", "été", "à", "°", "µs", "—", "“x”", "São", "Øre", "plain"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@settings(max_examples=25)
@given(
    form=st.sampled_from(["name: {}\n", "onnx: C:\\Users\\{}\\m.onnx\nprecision: fp16\n", '{{"name": "{}"}}']),
    words=st.lists(st.sampled_from(WORDS), min_size=1, max_size=3),
    ending=st.sampled_from(["\n", "\r\n"]),
)
def test_short_text_is_read_in_every_promised_encoding(encoding, form, words, ending):
    text = form.format(" ".join(words))
    Path("a.txt").write_bytes(text.replace("\n", ending).encode(encoding))
    with files.open_text(Path("a.txt")) as file:
        assert file.read() == text


@pytest.mark.parametrize(
    ("encoding", "offset"), [("utf-8", 65535), ("utf-8", 70_000), ("utf-8", 10**6), ("cp1252", 70_000)]
)
def test_a_late_accent_is_read_as_it_was_written(encoding, offset):
    text = ('{"id": 1}\n' * offset)[:offset] + "été\n"
    Path("a.txt").write_bytes(text.encode(encoding))
    with files.open_text(Path("a.txt")) as file:
        assert file.read()[offset:] == "été\n"


def test_plain_values_are_strict_json():
    assert files.plain({"a": (float("inf"), Path("x"), 1.5)}) == {"a": [None, "x", 1.5]}
