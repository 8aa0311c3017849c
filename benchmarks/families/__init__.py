"""Small members of real model families, with random weights.

They are shallow, since lowering takes time for each operator, but have every kind of block of their family.
"""

from benchmarks.families import (
    dense,
    detectors,
    generative,
    pictures,
    recommenders,
    speech,
    text,
    video,
    vision,
    voices,
)
from benchmarks.families.kit import Family, Maker

__all__ = ["FAMILIES", "Family"]

FAMILIES: dict[str, tuple[str, Maker]] = {
    name: (task, make)
    for domain in (vision, dense, detectors, pictures, generative, video, speech, voices, text, recommenders)
    for task, makers in domain.TASKS.items()
    for name, make in makers.items()
}
