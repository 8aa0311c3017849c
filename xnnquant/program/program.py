"""From converted graphs to a verified `.pte`, with what mobile builds pass along."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from xnnquant.backend.lowering import Lowered, lower
from xnnquant.backend.targets import HOST, Target, arm_targets
from xnnquant.errors import ConfigError, ProgramError, warn
from xnnquant.files import PathLike, replacing
from xnnquant.planning.decisions import layers_off_plan
from xnnquant.program import verification
from xnnquant.program.method import Method


def targets_for(verify: bool, verify_on: Iterable[str]) -> list[Target]:
    """Called before lowering, so that a missing tool is named at once, and this machine's runtime starts meanwhile."""
    on_arm = arm_targets(verify_on)
    if on_arm and not verify:
        raise ConfigError("verify_on asks for verification, and verify=False forbids it. Drop one of them.")
    return list(dict.fromkeys([HOST, *on_arm])) if verify else []


def build_program(
    methods: Mapping[str, Method],
    *,
    partitioners: Sequence[Any] = (),
    constant_methods: Mapping[str, Any] | None = None,
    backend_config: Any = None,
    etrecord: PathLike | None = None,
    verify: bool = True,
    verify_on: Iterable[str] = (),
) -> Lowered:
    if targets := targets_for(verify, verify_on):
        HOST.start()
    lowered = lower_methods(
        methods,
        partitioners=partitioners,
        constant_methods=constant_methods,
        backend_config=backend_config,
        etrecord=etrecord is not None,
    )
    hold_to_plan(lowered, methods)
    if targets:
        verification.verify(lowered.program, methods, targets)
    if etrecord is not None:
        with replacing(etrecord) as scratch:
            lowered.etrecord.save(str(scratch))
    return lowered


def lower_methods(methods: Mapping[str, Method], *, etrecord: bool = False, **options: Any) -> Lowered:
    exported = {name: method.export(with_history=etrecord) for name, method in methods.items()}
    return lower(exported, etrecord=etrecord, **options)


def hold_to_plan(lowered: Lowered, methods: Mapping[str, Method]) -> None:
    for name, method in methods.items():
        if strays := layers_off_plan(method.graph, lowered.layers_outside[name]):
            message = (
                f"The delegate refused {', '.join(map(repr, strays))} of {name!r}, planned as int8. Outside it, a "
                "layer runs slowly, in float, and has its weight dequantized on each call. Fix the sizes that vary "
                "there, or keep it in float with set_module_name(name, None)."
            )
            if method.is_strict:
                raise ProgramError(f"{message} Drop strict=True to accept the program as it is.")
            warn(message)
