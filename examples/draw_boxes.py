"""Draws a detector's boxes on a folder of images.

    python -m pipeline model.onnx=yolov5n.onnx model.preprocess.frame=720x1280 model.preprocess.resize=letterbox \\
        model.postprocess.nms=true hydra.run.dir=outputs/detector
    python examples/draw_boxes.py outputs/detector photos drawn
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

import pipeline


def corners_of(box: np.ndarray, angle: float) -> np.ndarray:
    """Returns the four corners of x1, y1, x2, y2, turned clockwise about its centre."""
    centre, cos, sin = (box[:2] + box[2:]) / 2, np.cos(angle), np.sin(angle)
    return (box[[[0, 1], [2, 1], [2, 3], [0, 3]]] - centre) @ [[cos, sin], [-sin, cos]] + centre


def draw(engine: pipeline.Engine, image: Image.Image, bgr: bool) -> int:
    """Draws on the image, and returns the number of objects."""
    (frames,) = engine.pinned_inputs().values()
    # A camera's frames have the engine's size already. A photograph is fitted into a corner of one.
    fitted = ImageOps.contain(image, (frames.shape[2], frames.shape[1]))
    frames[...] = 114
    frames[0, : fitted.height, : fitted.width] = np.asarray(fitted)[..., :: -1 if bgr else 1]
    outputs = engine(frames)
    count, pen = int(outputs["count"][0]), ImageDraw.Draw(image)
    boxes = outputs["boxes"][0, :count] * image.width / fitted.width
    is_rotated = "extras" in outputs and outputs["extras"].shape[2] == 1
    for row, box in enumerate(boxes):
        score, label = outputs["scores"][0, row], outputs["labels"][0, row]
        corners = corners_of(box, outputs["extras"][0, row, 0] if is_rotated else 0)
        colour = f"hsv({label * 137 % 360}, 100%, 100%)"
        pen.polygon(corners.ravel().tolist(), outline=colour, width=2)
        pen.text(tuple(corners[0] + (4, 2)), f"{label}: {score:.2f}", colour, stroke_width=1, stroke_fill="black")
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine", help="a run folder, an exported folder or a plan file")
    parser.add_argument("images", type=Path, help="a folder of images")
    parser.add_argument("out", type=Path, help="a folder for the drawings")
    parser.add_argument("--bgr", action="store_true", help="the engine takes BGR frames")
    arguments = parser.parse_args()
    if not arguments.images.is_dir() or arguments.images.resolve() == arguments.out.resolve():
        parser.error("give a folder of images, and another folder for the drawings")
    with pipeline.open_engine(arguments.engine) as engine:
        if "count" not in engine.outputs or [tensor.dtype for tensor in engine.inputs.values()] != [np.uint8]:
            parser.error("build the engine with model.preprocess.frame=720x1280 model.postprocess.nms=true")
        arguments.out.mkdir(parents=True, exist_ok=True)
        for path in sorted(arguments.images.iterdir()):
            try:
                with Image.open(path) as file:
                    image = ImageOps.exif_transpose(file).convert("RGB")
            except OSError:
                print(f"{path.name}: skipped, since it cannot be read as an image")
                continue
            print(f"{path.name}: {draw(engine, image, arguments.bgr)} objects")
            image.save(arguments.out / f"{path.name}.jpg", quality=90)


if __name__ == "__main__":
    try:
        main()
    except pipeline.PipelineError as error:
        raise SystemExit(f"error: {error}") from None
