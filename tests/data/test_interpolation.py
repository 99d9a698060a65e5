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


def test_a_centre_crop_takes_whole_pixels_of_the_resized_image(tmp_path):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 77, 3), np.uint8))
    image.save(tmp_path / "noise.png")
    settings = PreprocessSettings(resize="center_crop", crop_fraction=0.875, scale=1.0)
    read = ImageInput(TensorInfo("x", "float32", (1, 3, 28, 28)), (1, 3, 28, 28), settings).read(tmp_path / "noise.png")
    expected = np.asarray(image.resize((49, 32), Image.Resampling.BILINEAR))[2:30, 10:38]
    np.testing.assert_allclose(read[0].transpose(1, 2, 0), expected, atol=1)
