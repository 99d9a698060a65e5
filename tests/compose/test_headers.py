from pathlib import Path

import pytest

from pipeline.compose import loader
from pipeline.core import files


@pytest.mark.parametrize(
    "head",
    [
        "---\n# @package _global_\n",
        "%YAML 1.1\n---\n\n#@package _global_  # at the top level\n",
        "# The release.\n\n# @package _global_\n---\n",
        "--- # @package _global_\n",
    ],
)
def test_an_experiments_header_is_found_anywhere_above_the_first_key(head):
    files.write_text(Path("conf/experiment/app.yaml"), f"{head}precision: fp16\n")
    assert loader.resolve(["+experiment=app"])[0]["precision"] == "fp16"
