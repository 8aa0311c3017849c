"""Quantize a sentence embedder that takes text of any length, and search with it on the runtime.

The program has no padding, so a short query costs less than a long one. Its pooling and normalization are inside it.
"""

import argparse
import itertools
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

import xnnquant

MOST_TOKENS = 128
# Each help article, and three ways to ask for it. Use your app's own texts, and a few hundred if you can.
ARTICLES = {
    "Reset your password from the sign-in screen.": ["forgot password", "I am locked out", "can't log in any more"],
    "Cancel a subscription under Billing.": ["stop paying", "end my plan", "how do I unsubscribe from premium?"],
    "Refunds reach your card within five days.": ["money back", "I was charged twice", "when will I be repaid?"],
    "Download songs to listen without a connection.": ["offline", "music on a plane", "play with no internet"],
    "Turn on dark mode under Appearance.": ["night theme", "the screen is too bright", "make the background black"],
    "Pair headphones in the Bluetooth menu.": ["wireless earbuds", "connect my headset", "my speaker is not found"],
    "Clear the cache to free up storage.": ["disk full", "the app takes too much space", "no room left on my phone"],
    "Silence alerts under Notifications.": ["mute", "too many pop-ups", "stop buzzing me while I am asleep"],
    "Share a playlist by sending its link.": ["send my mix", "show a friend my songs", "post my tracks online"],
    "Change the language under Region.": ["Spanish menus", "translate the app", "I do not read English well"],
    "Delete your account and all its data.": ["erase me", "remove my profile", "I want to leave for good"],
    "Add up to five relatives to a family plan.": ["invite my kids", "add my wife", "one bill for the household"],
}


class Embedder(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, tokens: Tensor) -> Tensor:
        return nn.functional.normalize(self.encoder(tokens).last_hidden_state.mean(1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default="how can I get rid of these reminders?")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a hub name, or a folder")
    parser.add_argument("--output", type=Path, default=Path("embedder.pte"))
    arguments = parser.parse_args()
    disable_progress_bar()
    model = Embedder(AutoModel.from_pretrained(arguments.model)).eval()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)

    def tokens_of(text: str) -> Tensor:
        return tokenizer(text, truncation=True, max_length=MOST_TOKENS, return_tensors="pt")["input_ids"]

    def search(embed: nn.Module, queries: list[str]) -> Tensor:
        """The position of the best article for each query."""
        index, asked = (torch.cat([embed(tokens_of(text)) for text in texts]) for texts in (ARTICLES, queries))
        return (asked @ index.T).argmax(1)

    questions = list(itertools.chain(*ARTICLES.values()))

    def share_found(embed: nn.Module) -> float:
        return float((search(embed, questions) == torch.arange(len(questions)) // 3).float().mean())

    calibration = [tokens_of(article) for article in ARTICLES]
    result = xnnquant.quantize(
        model,
        calibration[0],
        calibration,
        dynamic_shapes=({1: torch.export.Dim("length", min=2, max=MOST_TOKENS)},),
        validation=[tokens_of(question) for question in questions],
        evaluate=share_found,
    )
    result.save(arguments.output)
    print(result.report.summary, f"Wrote {arguments.output}", sep="\n\n")
    print(f"{arguments.query} -> {list(ARTICLES)[int(search(result, [arguments.query]))]}")


if __name__ == "__main__":
    main()
