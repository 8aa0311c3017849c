"""Variable sizes, as export records them."""

from typing import Any

import torch


def affine_form(size: torch.SymInt) -> tuple[Any, int, int] | None:
    """The symbol, factor and offset of a size that is factor * symbol + offset."""
    expression = size.node.expr
    if not expression.free_symbols:
        return None
    symbol = min(expression.free_symbols, key=str)
    factor, offset = expression.coeff(symbol), expression.subs(symbol, 0)
    is_affine = factor.is_Integer and offset.is_Integer and expression == factor * symbol + offset
    return (symbol, int(factor), int(offset)) if is_affine else None
