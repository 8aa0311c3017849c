"""The private names of ExecuTorch that xnnquant relies on. A test fails when one moves."""

from typing import Any


def define_embedding_operators() -> None:
    import executorch.exir.passes._quant_patterns_and_replacements  # noqa: F401


def parse_program(program: bytes) -> Any:
    from executorch.exir._serialize._program import deserialize_pte_binary

    return deserialize_pte_binary(program).program


def edge_config() -> Any:
    """Skips the check against the core operator set, which refuses programs that run. Verification runs them."""
    from executorch.exir import EdgeCompileConfig

    return EdgeCompileConfig(_check_ir_validity=False)
