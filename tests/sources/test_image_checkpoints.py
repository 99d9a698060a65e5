"""An image checkpoint gives each image the size and the answer that transformers does."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pipeline.cli.compose import loader
from pipeline.config import options
from pipeline.config.preprocess import PreprocessSettings
from pipeline.config.resolved import Config
from pipeline.core.record.export_manifest import write_manifest
from pipeline.core.signature.info import TensorInfo
from pipeline.core.signature.shapes import ShapeRange
from pipeline.deploy.staleness import StalenessChecker
from pipeline.graph.vision.images import ImageInput
from pipeline.graph.vision.proportions import scaled_size
from tests import support
from tests.sources.test_checkpoints import answers, run, torch  # noqa: F401 (torch is a fixture)

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("torch")]

PATCHES = {"keep_aspect_ratio": True, "ensure_multiple_of": 14}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Detr", {}),
        ("Detr", {"size": {"shortest_edge": 800, "longest_edge": 800}}),
        ("Yolos", {"size": {"shortest_edge": 512, "longest_edge": 1333}}),
        ("Mask2Former", {"size": {"shortest_edge": 384, "longest_edge": 2048}}),
        ("DPT", {"size": {"height": 518, "width": 518}, **PATCHES}),
    ],
)
def test_sizes_are_those_of_the_processor(name, settings):
    import transformers

    from pipeline.sources.checkpoints import image_preprocessing

    processor = getattr(transformers, f"{name}ImageProcessor")(**settings)
    steps, sizes = image_preprocessing.proportional_steps(processor)
    rng = np.random.default_rng(0)
    for height in rng.integers(200, 1200, 20).tolist():
        size = height, int(height * 1.9 ** rng.uniform(-1, 1))
        assert scaled_size(*size, sizes, PreprocessSettings(**steps)) == image_preprocessing.resized(processor, size)


def test_a_processor_with_another_rule_gets_none_of_ours():
    import transformers

    from pipeline.sources.checkpoints import image_preprocessing

    processor = transformers.GLPNImageProcessor()
    assert image_preprocessing.proportional_steps(processor) is None
    assert not image_preprocessing.is_matched(processor, {}, ShapeRange(*[(512, 512)] * 3))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in ("ViT", "CLIP", "DeiT", "Levit", "PoolFormer", "EfficientNet", "Segformer")),
        ("ConvNext", {"size": {"shortest_edge": 224}}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("MobileViT", {"size": {"shortest_edge": 288}}),
    ],
)
def test_pixels_are_those_of_a_processor_of_one_size(name, settings):
    import transformers

    from pipeline.sources.checkpoints import image_preprocessing

    processor = getattr(transformers, f"{name}ImageProcessor")(**settings)
    steps = image_preprocessing.pixel_steps(processor)
    steps |= image_preprocessing.crop_steps(processor, steps)
    size = image_preprocessing.resized(processor)
    tensor = TensorInfo("x", "float32", (1, 3, *size))
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (301, 452, 3), np.uint8))
    expected = processor(images=noise, return_tensors="pt")["pixel_values"].numpy()
    actual = ImageInput(tensor, tensor.shape, options.read(PreprocessSettings, steps)).from_image(noise)
    assert np.abs(actual - expected).mean() < 0.05 * expected.std()
    assert image_preprocessing.is_matched(processor, steps, ShapeRange(size, size, size))
    assert not image_preprocessing.is_matched(
        processor, steps | {"resize": "center_crop", "crop_fraction": 0.8}, ShapeRange(size, size, size)
    )


def save_detr(backbone):
    import transformers

    sizes = dict.fromkeys(("d_model", "encoder_ffn_dim", "decoder_ffn_dim"), 16)
    config = transformers.DetrConfig(backbone_config=backbone, encoder_layers=1, decoder_layers=1, **sizes)
    config.update({"init_std": 0.5, "num_queries": 10})
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 120, "longest_edge": 200})
    return saved(transformers.DetrForObjectDetection(config), processor)


def saved(model, processor):
    for part in (model, processor):
        part.save_pretrained("net")
    return model.eval(), processor


def first_profile(record):
    return record.parse.facts.profiles[0]["pixel_values"]


def check_answers(record, model, processor, output):
    """Compares on smooth pictures, which Pillow and the processor resize alike."""
    settings = options.read(PreprocessSettings, record.config["model"]["preprocess"])
    image = ImageInput(record.parse.facts.inputs[0], first_profile(record).opt, settings, first_profile(record))
    colours = Image.fromarray(np.random.default_rng(0).integers(0, 256, (3, 3, 3), np.uint8))
    for size in ((300, 200), (151, 290)):
        picture = colours.resize(size, Image.Resampling.BILINEAR)
        picture.save("a.png")
        expected = model(**processor(images=picture, return_tensors="pt"))[output].detach().numpy()
        actual = answers(record, pixel_values=image.read(Path("a.png")))[output]
        np.testing.assert_allclose(actual, expected, atol=0.02 * np.abs(expected).max())


def test_a_detr_keeps_each_images_proportions_unless_the_user_asks_for_one_size():
    import transformers

    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], layer_type="basic")
    model, processor = save_detr(backbone)
    record = run("model.checkpoint=net")
    assert (first_profile(record).min, first_profile(record).max) == ((1, 3, 40, 40), (1, 3, 200, 200))
    assert not record.notes
    check_answers(record, model, processor, "logits")
    record = run("model.checkpoint=net", "shapes={dims:{batch:1,height:[60,120,120],width:160}}")
    assert (first_profile(record).min, first_profile(record).max) == ((1, 3, 60, 160), (1, 3, 120, 160))
    for override, size in (
        ("model.preprocess.frame=90x160", (112, 200)),
        ("model.preprocess.resize=stretch", (120, 160)),
    ):
        record = run("model.checkpoint=net", override)
        assert first_profile(record).min == first_profile(record).max == (1, 3, *size)
        assert record.config["model"]["preprocess"]["resize"] == "stretch" and record.parse.facts.checkpoint.reused


def test_an_export_from_before_the_resizing_was_corrected_is_stale():
    import transformers

    save_detr(transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic"))
    job = ["model.checkpoint=net", "stages=[build]", "export.to=dist", "precision=fp16"]
    run(*job)
    settings, manifest = Config(loader.resolve(job)[0]).settings, support.read_json("dist/export.json")
    assert StalenessChecker().target(settings).state == "current"
    manifest["made_from"]["the pipeline's revision"] = 1
    write_manifest(Path("dist"), manifest)
    assert "may resize images otherwise" in StalenessChecker().target(settings).reasons[0]


def test_a_model_that_calls_int_on_its_size_still_takes_any():
    import transformers

    backbone = transformers.Dinov2Config(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=84, reshape_hidden_states=False
    )
    config = transformers.DepthAnythingConfig(
        backbone_config=backbone,
        reassemble_hidden_size=8,
        reassemble_factors=[2],
        neck_hidden_sizes=[8],
        fusion_hidden_size=8,
        initializer_range=0.2,
    )
    processor = transformers.DPTImageProcessor(size={"height": 84, "width": 84}, **PATCHES)
    model, processor = saved(transformers.DepthAnythingForDepthEstimation(config), processor)
    check_answers(run("model.checkpoint=net"), model, processor, "predicted_depth")


def test_a_model_that_cannot_be_traced_for_any_size_takes_one_and_says_why():
    import transformers

    save_detr(transformers.SwinConfig(embed_dim=8, depths=[2, 2], num_heads=[1, 1], window_size=3))
    record = run("model.checkpoint=net")
    assert first_profile(record).min[2:] == first_profile(record).max[2:] == (120, 120)
    notes = " ".join(note.text for note in record.notes)
    assert "since a dynamic one failed" in notes and "stretched" in notes
