"""Models that score items for a user."""

import itertools

import torch
from torch import Tensor, nn

from benchmarks.families.kit import Input, Maker, with_inputs

ITEMS, TABLES, TABLE_ROWS, IDS_IN_A_BAG, WIDTH, DENSE_FEATURES = 32, 3, 1000, 4, 32, 13


def perceptron(*widths: int) -> nn.Sequential:
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*(module for pair in pairs for module in (nn.Linear(*pair), nn.ReLU())))


class Dlrm(nn.Module):
    """Each table pools a bag of ids, and the products of all pairs of features go to the top layers."""

    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(TABLE_ROWS, WIDTH, mode="mean") for _ in range(TABLES))
        self.register_buffer("pairs", torch.tril_indices(TABLES + 1, TABLES + 1, -1))
        self.bottom = perceptron(DENSE_FEATURES, 512, 256, WIDTH)
        self.top = nn.Sequential(perceptron(WIDTH + self.pairs.shape[1], 1024, 1024, 512), nn.Linear(512, 1))

    def forward(self, dense: Tensor, ids: Tensor) -> Tensor:
        own = self.bottom(dense)
        features = torch.stack([own, *(table(ids[index]) for index, table in enumerate(self.tables))], 1)
        products = (features @ features.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([own, products], 1))


IDS = Input((TABLES, ITEMS, IDS_IN_A_BAG), lambda shape: torch.randint(TABLE_ROWS, shape))

TASKS: dict[str, dict[str, Maker]] = {
    "recommendation": {"DLRM": lambda: with_inputs(Dlrm(), Input((ITEMS, DENSE_FEATURES)), IDS)}
}
