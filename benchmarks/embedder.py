"""A text embedder from `xnnquant quantize`, beside ExecuTorch's quantizer and float, on SST-2's sentences.

    python -m benchmarks.embedder DATA [--model sentence-transformers/all-MiniLM-L6-v2] [--work FOLDER] [--profile]

Programs already in the work folder are reused.
"""

import argparse
from pathlib import Path

import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as stock
from sentence_transformers import SentenceTransformer
from tabulate import tabulate
from torch import Tensor

import xnnquant
from benchmarks import instructions, peers
from xnnquant.hub.data.examples import text_examples
from xnnquant.hub.pretrained.checkpoints import identify
from xnnquant.hub.pretrained.model import Pretrained
from xnnquant.hub.pretrained.opening import open_pretrained
from xnnquant.runtime.summary import summarize
from xnnquant.runtime.targets import HOST, Call

VARIANTS = "float", "stock-dynamic", "xnnquant"
LENGTHS = 8, 64, 256
NEIGHBOURS = 1, 10


def build(variant: str, name: str, pretrained: Pretrained, calibration: Path) -> bytes:
    if variant == "xnnquant":
        return xnnquant.quantize_pretrained(name, calibration).to_pte()
    example = pretrained.example()
    if variant == "float":
        return peers.lower(pretrained.module, example, pretrained.dynamic_shapes)
    config = stock.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=True)
    quantizer = stock.XNNPACKQuantizer().set_operator_type(torch.ops.aten.linear.default, config)
    return peers.with_plugin(pretrained.module, quantizer, [example], pretrained.dynamic_shapes)


def nearest(vectors: Tensor, count: int) -> Tensor:
    """For each sentence, which of the others are among its nearest."""
    similarities = (vectors @ vectors.T).fill_diagonal_(-torch.inf)
    return torch.zeros_like(similarities, dtype=torch.bool).scatter(1, similarities.topk(count).indices, True)


def kept_neighbours(vectors: Tensor, exact: Tensor, count: int) -> float:
    return float((nearest(vectors, count) & nearest(exact, count)).sum() / (count * len(exact)))


def counted(program: bytes, ids: Tensor, *, prints_a_profile: bool) -> float:
    call = Call("forward", [ids, torch.ones_like(ids)])
    found = instructions.run_some(program, [call, call])
    if prints_a_profile:
        outside = instructions.outside_the_delegates(program, found)
        print(
            f"At {ids.shape[1]} tokens, {sum(outside.values()):.2f} of {found.millions:.2f} are outside the delegates"
        )
        print(tabulate(list(outside.items())[:8], floatfmt=".3f"))
    return found.millions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with SST-2; see docs/benchmark.md")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="an embedder on Hugging Face")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--lengths", nargs="*", type=int, default=LENGTHS, help="at which to count instructions")
    parser.add_argument("--profile", action="store_true", help="also print the operators outside the delegates")
    parser.add_argument("--work", type=Path, default=Path("build/embedder"))
    arguments = parser.parse_args()
    work = arguments.work / Path(arguments.model).name
    work.mkdir(parents=True, exist_ok=True)

    sentences = [example.source for example in text_examples(arguments.data / "sst2-dev.tsv", "SST-2")]
    model = SentenceTransformer(arguments.model, device="cpu")
    exact = model.encode(sentences, convert_to_tensor=True, normalize_embeddings=True)
    float_bytes = sum(parameter.nbytes for parameter in model.parameters())
    pretrained, _ = open_pretrained(identify(arguments.model), {})
    calls = [Call("forward", list(pretrained.inputs(pretrained.encode(text)))) for text in sentences]
    long_text, _ = pretrained.inputs(pretrained.encode(" ".join(sentences)))

    rows = []
    for variant in arguments.variants:
        path = work / f"{variant}.pte"
        if not path.exists():
            path.write_bytes(build(variant, arguments.model, pretrained, arguments.data / "sst2-calibration.tsv"))
        program = path.read_bytes()
        vectors = torch.cat([vector for (vector,) in HOST.run(program, calls, expected_seconds=60)])
        kept = [kept_neighbours(torch.nn.functional.normalize(vectors), exact, count) for count in NEIGHBOURS]
        counts = [counted(program, long_text[:, :n], prints_a_profile=arguments.profile) for n in arguments.lengths]
        row = [variant, f"{len(program) / 1e6:.1f}", f"{len(program) / float_bytes:.3f}"]
        row += [f"{share:.1%}" for share in kept]
        rows.append([*row, summarize(program).delegates, *(f"{count:.1f}" for count in counts)])
    headers = ["Program", "MB", "Of float", *(f"Nearest {count} kept" for count in NEIGHBOURS), "Delegate calls"]
    headers += [f"Arm, {length} tokens" for length in arguments.lengths]
    print(tabulate(rows, headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
