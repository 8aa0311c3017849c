"""The fast matrix products give torch's results."""

import pytest
import torch

from xnnquant.graph import products


@pytest.mark.parametrize("weight", [lambda w: w[:, :300], lambda w: w[:300].T, lambda w: w[::2, ::2]])
def test_a_weight_may_have_any_strides(weight):
    rows, weight = torch.randn(2, 64, 300), weight(torch.randn(600, 600))
    bias = torch.randn(2 * len(weight))[::2]
    torch.testing.assert_close(products.linear(rows, weight, bias), rows @ weight.T + bias, atol=1e-3, rtol=0)
    products.linear(rows.requires_grad_(), weight, bias).mul_(2).sum().backward()
    torch.testing.assert_close(rows.grad, 2 * weight.sum(0).expand_as(rows), atol=1e-3, rtol=0)


@pytest.mark.parametrize("stacks", [1, 2])
def test_a_batched_product_of_slices(stacks):
    left, right = torch.randn(stacks, 400, 600)[..., 100:400], torch.randn(stacks, 64, 600).mT[:, 100:400]
    with torch.no_grad():
        torch.testing.assert_close(products.bmm(left, right), left @ right, atol=1e-3, rtol=0)


@pytest.mark.parametrize("is_symmetric", [True, False])
def test_a_sum_of_products_can_be_read_between_additions(is_symmetric):
    total, expected = products.ProductSum(torch.zeros(1, 600, 600)), 0
    for count in (700, 700, 9, 300):
        left = torch.randn(1, count, 600)
        total.add(left, right := left if is_symmetric else torch.randn_like(left))
        expected += left.mT @ right
        if count < 700:
            torch.testing.assert_close(total.total(), expected, atol=1e-2, rtol=0)
