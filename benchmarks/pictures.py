"""A vision-language model from `xnnquant llm --images`, on photos, beside transformers' `generate` in float.

    python -m benchmarks.pictures DATA [--model HuggingFaceTB/SmolVLM-256M-Instruct] [--photos 50] [--arm]
        [--work FOLDER]

Programs and the float model's answers already in the work folder are reused.
"""

import argparse
import itertools
import re
import statistics
import time
from pathlib import Path

import torch
import transformers
from PIL import Image
from tabulate import tabulate

import xnnquant
from benchmarks import instructions, measure
from xnnquant.graph.closeness import divergences
from xnnquant.hub.text.generation import Generator
from xnnquant.hub.vision.encoder import ENCODER
from xnnquant.hub.vision.methods import DECODER, TABLE
from xnnquant.hub.vision.pictures import read_picture
from xnnquant.hub.vision.runner import PictureGenerator
from xnnquant.runtime.targets import HOST, Call

# xnnquant calibrates on none of these. The first word of an answer to the second depends on the photo.
PROMPTS = "What does this photo show?", "Name the main object in one word."
ANSWER_TOKENS, CALIBRATION_PHOTOS = 16, 30
VARIANTS = "xnnquant", "with photos"


def from_generate(name: str, questions: list[tuple[Path, str]]) -> dict:
    """The float model's bytes and answers. Its own processor resizes each photo, to one tile."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    processor, answers = transformers.AutoProcessor.from_pretrained(name), []
    for photo, prompt in questions:
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}
        text = processor.apply_chat_template([turn], add_generation_prompt=True)
        inputs = processor(text=text, images=[Image.open(photo)], do_image_splitting=False, return_tensors="pt")
        found = model.generate(
            **inputs, max_new_tokens=ANSWER_TOKENS, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        asked, said = (each.tolist() for each in found.sequences[0].tensor_split([inputs.input_ids.shape[1]]))
        answers.append((asked, said, torch.cat(found.logits), processor.decode(said, skip_special_tokens=True)))
    return {"bytes": sum(each.nbytes for each in model.parameters()), "answers": answers}


def first_word(text: str) -> list[str]:
    return re.findall(r"\w+", text)[:1]


def from_the_runner(generator: PictureGenerator, photo: Path, prompt: str) -> tuple[str, float]:
    """The answer, and the processor's seconds from the file to its first piece."""
    start, times = time.process_time(), []
    text = generator.generate(prompt, ANSWER_TOKENS, lambda _: times.append(time.process_time()), image=photo)
    return text, next(iter(times), time.process_time()) - start


def kl(
    generator: PictureGenerator, photo: Path, asked: list[int], said: list[int], exact: torch.Tensor
) -> torch.Tensor:
    """For each token of the float model's answer."""
    parts = generator.layout.parts(asked, [generator.frame.around(read_picture(photo))], generator.chunk)
    rows = [generator.feed(parts)]
    rows += [generator.logits([token], len(asked) + place) for place, token in enumerate(said[:-1])]
    return divergences(exact, torch.stack(rows))


def peak_bytes(program: bytes, generator: PictureGenerator, photo: Path) -> int | None:
    """Through a picture, and a chunk of text at the end of the context."""
    calls = [
        Call(ENCODER, [generator.frame.around(read_picture(photo))]),
        Call(TABLE, [torch.zeros(1, generator.chunk, dtype=torch.int64)]),
    ]
    _, rows = HOST.run(program, calls, expected_seconds=10)
    calls.append(Call(DECODER, [*rows, torch.tensor([generator.context - generator.chunk])]))
    return HOST.peak_bytes(program, calls, 10)


def counts(folder: Path, file_name: str, photo: Path, asked: list[int]) -> list[str]:
    """Arm's millions of instructions for the encoder, and for all tokens of a prompt as one call of the decoder."""
    generator = Generator.of_folder(folder, PictureGenerator)
    program = (folder / file_name).read_bytes()
    (rows,) = HOST.run(program, [Call(TABLE, [torch.tensor([asked])])], expected_seconds=10)
    calls = Call(ENCODER, [generator.frame.around(read_picture(photo))]), Call(DECODER, [*rows, torch.tensor([0])])
    return [f"{instructions.millions(program, [call]):,.0f}" for call in calls]


def figures(folder: Path, questions: list[tuple[Path, str]], expected: dict) -> list[str]:
    generator, program = Generator.of_folder(folder, PictureGenerator), (folder / "model.pte").read_bytes()
    same_words, same_texts, waits, kls = [], [], [], []
    for (photo, prompt), (*tokens_and_logits, wanted) in zip(questions, expected["answers"], strict=True):
        text, wait = from_the_runner(generator, photo, prompt)
        same_words.append(first_word(text) == first_word(wanted))
        same_texts.append(text == wanted)
        waits.append(wait)
        kls.append(kl(generator, photo, *tokens_and_logits))
    sizes = f"{len(program) / 1e6:.1f}", f"{len(program) / expected['bytes']:.3f}"
    shares = (f"{statistics.mean(each):.0%}" for each in (same_words, same_texts))
    peak = peak_bytes(program, generator, questions[0][0])
    costs = f"{statistics.median(waits):.2f}", f"{peak / 1e6:.0f}" if peak else ""
    return [*sizes, *shares, f"{torch.cat(kls).mean():.3f}", *costs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of photos; see docs/benchmark.md")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="a SmolVLM on Hugging Face")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS[:1])
    parser.add_argument("--photos", type=int, default=50, help="how many to score")
    parser.add_argument("--arm", action="store_true", help="also count instructions on Arm, under qemu")
    parser.add_argument("--work", type=Path, default=Path("build/pictures"))
    arguments = parser.parse_args()
    (work := arguments.work / Path(arguments.model).name).mkdir(parents=True, exist_ok=True)
    measure.use_threads(1)
    photos = sorted((arguments.data / "imagenet").glob("*.jpg"))
    seen, others = photos[::32][:CALIBRATION_PHOTOS], [each for place, each in enumerate(photos) if place % 8]
    questions = list(zip(others[:: len(others) // arguments.photos][: arguments.photos], itertools.cycle(PROMPTS)))
    if not (answers := work / f"generate.{len(questions)}.pt").exists():
        torch.save(from_generate(arguments.model, questions), answers)
    expected, rows = torch.load(answers), []
    for variant in arguments.variants:
        if not (folder := work / variant).exists():
            calibration = seen if variant == "with photos" else None
            result = xnnquant.quantize_language_model(arguments.model, calibration=calibration, images=True)
            result.save(folder)
            (folder / instructions.WITHOUT_FLOAT16).write_bytes(instructions.without_float16(result))
        rows.append([variant, *figures(folder, questions, expected)])
    headers = "Program", "MB", "Of float", "Same first word", "Same answer", "KL", "First token, s", "Memory, MB"
    print(tabulate(rows, headers, "github", disable_numparse=True), flush=True)
    if arguments.arm:
        photo, asked = questions[0][0], expected["answers"][0][0]
        rows = []
        for variant in arguments.variants:
            rows.append([variant, *counts(work / variant, "model.pte", photo, asked)])
            before = counts(work / variant, instructions.WITHOUT_FLOAT16, photo, asked)
            rows.append([f"{variant} without float16", *before])
        headers = "Program", "Encoder, M instructions", f"A prompt of {len(asked)} tokens"
        print(tabulate(rows, headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
