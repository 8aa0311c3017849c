"""Take an Ultralytics YOLO from its checkpoint to a verified program, with one layer kept in float by its name.

It needs `pip install ultralytics`, which xnnquant itself does not import. Ultralytics downloads its own checkpoints.
"""

import argparse
from pathlib import Path

import torch
from PIL import Image
from torchvision.transforms import v2
from ultralytics import YOLO
from ultralytics.utils import ASSETS

import xnnquant

CALIBRATION_SAMPLES, VALIDATION_SAMPLES = 32, 8


def load(checkpoint: str) -> torch.nn.Module:
    """As Ultralytics' own exporter prepares it: with its batch norms fused, and one tensor as its result."""
    model = YOLO(checkpoint).model.float().eval().fuse(verbose=False)
    head = model.model[-1]
    head.export = True
    head.format = "executorch"
    return model


def views(folder: Path, size: int, count: int) -> list[torch.Tensor]:
    """Random views of a folder's photos, with values from 0 to 1, as the app will pass them."""
    paths = sorted(path for path in folder.iterdir() if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if not paths:
        raise SystemExit(f"{folder} has no JPEG or PNG photos.")
    view = v2.Compose([v2.ToImage(), v2.RandomResizedCrop(size, scale=(0.3, 1)), v2.RandomHorizontalFlip()])
    photos = (Image.open(paths[index % len(paths)]).convert("RGB") for index in range(count))
    return [(view(photo)[None] / 255).contiguous() for photo in photos]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", default="yolo11n.pt")
    parser.add_argument("--photos", type=Path, default=ASSETS, help="a folder; by default Ultralytics' two photos")
    parser.add_argument("--size", type=int, default=640)
    parser.add_argument("--keep-float", default="model.0.conv", help="a name from named_modules() or from the report")
    parser.add_argument("--output", type=Path, default=Path("detector.pte"))
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model = load(arguments.checkpoint)
    samples = views(arguments.photos, arguments.size, CALIBRATION_SAMPLES + VALIDATION_SAMPLES)
    calibration, unseen = samples[:CALIBRATION_SAMPLES], samples[CALIBRATION_SAMPLES:]
    with torch.no_grad():
        model(calibration[0])  # its head makes the grid of anchors on the first call of a size

    quantizer = xnnquant.XNNPACKQuantizer.automatic().set_module_name(arguments.keep_float, None)
    result = xnnquant.quantize(model, calibration[0], calibration, quantizer=quantizer, validation=unseen)
    result.save(arguments.output)  # which first runs the program, and compares its boxes and scores with the model's

    print(result.report.summary, end="\n\n")
    for row in result.report.layers:
        if row.selector != "automatic":
            print(f"{row.name}: {row.precision}, by the selector {row.selector}")
    print(f"Wrote {arguments.output}")


if __name__ == "__main__":
    main()
