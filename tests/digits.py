"""A small depthwise network, trained on scikit-learn's digits."""

import copy
import functools

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn


@functools.cache
def data():
    """Training images and labels, then test images and labels."""
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    pictures, labels = pixels[order].float().view(-1, 1, 8, 8) / 8 - 1, labels[order]
    return pictures[:1200], labels[:1200], pictures[1200:], labels[1200:]


def unit(inputs, outputs, kernel, **options):
    return [
        nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False, **options),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    ]


def train(model, epochs, rate):
    pictures, labels, _, _ = data()
    optimizer = torch.optim.Adam(model.parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * 24)
    model.train()
    for _ in range(epochs):
        for rows in torch.randperm(len(labels)).split(50):
            optimizer.zero_grad()
            F.cross_entropy(model(pictures[rows]), labels[rows]).backward()
            optimizer.step()
            schedule.step()
    return model.eval()


@functools.cache
def _trained(seed):
    torch.manual_seed(seed)
    body = [
        *unit(1, 16, 3),
        *unit(16, 16, 3, groups=16, stride=2),
        *unit(16, 32, 1),
        *unit(32, 32, 3, groups=32),
        *unit(32, 32, 1),
    ]
    return train(nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)), 8, 1e-2)


def trained(seed=0):
    return copy.deepcopy(_trained(seed))


def example():
    return (data()[2],)


def accuracy(model):
    _, _, pictures, labels = data()
    with torch.no_grad():
        return 100 * float((model(pictures).argmax(1) == labels).float().mean())
