"""Images are resized with the filter that the model was trained with."""

import numpy as np
import pytest
from PIL import Image

from pipeline.config.preprocess import PreprocessSettings
from pipeline.core.errors import InputError
from pipeline.core.signature.info import TensorInfo
from pipeline.graph.vision.images import ImageInput


@pytest.mark.parametrize(("name", "resampling"), [("bilinear", Image.BILINEAR), ("bicubic", Image.BICUBIC)])
def test_a_file_is_resized_as_declared(tmp_path, name, resampling):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (13, 11, 3), np.uint8))
    image.save(tmp_path / "a.png")
    tensor = TensorInfo("x", "uint8", (1, 8, 8, 3))
    (pixels,) = ImageInput(tensor, tensor.shape, PreprocessSettings(interpolation=name)).read(tmp_path / "a.png")
    np.testing.assert_array_equal(pixels, image.resize((8, 8), resampling))


def test_an_engine_resizes_frames_only_bilinearly():
    with pytest.raises(InputError, match="cannot apply to frames"):
        PreprocessSettings(frame=(720, 1280), interpolation="bicubic")
