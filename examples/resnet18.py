"""Quantize a pretrained ResNet-18, and compare its program with the float one on the ExecuTorch runtime."""

import argparse
import statistics
import time
from pathlib import Path

import timm
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from sklearn.datasets import load_sample_images
from torchvision.transforms import v2

import xnnquant


def crops(model: torch.nn.Module, count: int) -> list[torch.Tensor]:
    """Random views of the two photos that scikit-learn ships."""
    photos = [torch.tensor(photo).permute(2, 0, 1) / 255 for photo in load_sample_images().images]
    normalize = v2.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    view = v2.Compose([v2.RandomResizedCrop(224, scale=(0.2, 1)), v2.RandomHorizontalFlip(), normalize])
    return [view(photos[index % 2])[None].contiguous() for index in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="hf_hub:timm/resnet18.a1_in1k", help="any name that timm takes")
    parser.add_argument("--output", type=Path, default=Path("resnet18.pte"))
    parser.add_argument(
        "--verify-on", action="append", default=[], metavar="CPU", help="such as cortex-a76; needs qemu"
    )
    arguments = parser.parse_args()
    output = arguments.output
    torch.manual_seed(0)
    model = timm.create_model(arguments.model, pretrained=True).eval()
    calibration, unseen = crops(model, 32), crops(model, 32)

    result = xnnquant.quantize(model, calibration[0], calibration)
    result.save(output, verify_on=arguments.verify_on)
    print(result.report.headline, result.report.program, sep="\n")

    edge = to_edge_transform_and_lower(torch.export.export(model, (unseen[0],)), partitioner=[XnnpackPartitioner()])
    programs = {"float": edge.to_executorch().buffer, "int8": output.read_bytes()}
    methods = {name: Runtime.get().load_program(program).load_method("forward") for name, program in programs.items()}
    answers, times = ({name: [] for name in programs} for _ in range(2))
    for image in unseen:
        for name, method in methods.items():
            start = time.perf_counter()
            answers[name].append(int(method.execute([image])[0].argmax()))
            times[name].append(1000 * (time.perf_counter() - start))
    print(f"\n{'':6}{'size':>10}{'latency':>11}  same answer as float")
    for name, program in programs.items():
        same = sum(a == b for a, b in zip(answers[name], answers["float"], strict=True))
        print(f"{name:6}{len(program) / 1e6:7.1f} MB{statistics.median(times[name]):8.1f} ms  {same} of {len(unseen)}")
    print(f"\nWrote {output}")


if __name__ == "__main__":
    main()
