from pathlib import Path

import pytest

from pipeline.cli.compose import loader
from pipeline.core import files


@pytest.mark.parametrize(
    "head",
    [
        "---\n# @package _global_\n",
        "%YAML 1.1\n---\n\n#@package _global_  # at the top level\n",
        "# The release.\n\n# @package _global_\n---\n",
        "--- # @package _global_\n",
        "",
    ],
)
def test_an_experiment_sets_top_level_keys_however_its_header_is_written(head):
    files.write_text(Path("conf/experiment/app.yaml"), f"{head}precision: fp16\n")
    assert loader.resolve(["+experiment=app"])[0]["precision"] == "fp16"


def test_any_other_files_header_is_found_below_a_document_marker():
    files.write_text(Path("conf/builder/mine.yaml"), "---\n# @package _global_\nprecision: fp16\n")
    assert loader.resolve(["builder=mine"])[0]["precision"] == "fp16"
