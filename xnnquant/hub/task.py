"""`Task`: a model as a record of all that one of ExecuTorch's runners needs of it.

`building.py` makes a program of such a record, `scoring.py` plays its scripts, and `result.py` writes its folder.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.fx import GraphModule

from xnnquant.annotation.conversion.heads import split_large_attention
from xnnquant.capture.exporting import Captured
from xnnquant.deploy.method import Method
from xnnquant.deploy.program import Program
from xnnquant.deploy.report.report import Report, build_report
from xnnquant.deploy.verification.truth import Truth
from xnnquant.engine.calibration.dataset import Dataset, Sample
from xnnquant.hub.scoring import Bar, Scores, Script

Files = Mapping[str, bytes]  # those beside `model.pte`, by their names


@dataclass
class TaskGraph:
    """A planned graph, with what is done to it after the engine.

    Attributes:
        last_edit: Changes the converted graph and the float one alike.
        cache_samples: Show which caches of keys and values may be stored in float16, and which attention may run in it.
    """

    captured: Captured
    last_edit: Callable[[GraphModule], None] = split_large_attention
    cache_samples: Sequence[Sample] = ()


def _check_nothing(_runner: Any, _program: Program, _files: Files, _scripts: Sequence[Script]) -> None:
    """For an app that calls the program's methods itself."""


def _plain_report(program: Program, _files: Files, _scripts: Sequence[Script], _scores: Scores) -> Report:
    return build_report(program)


class Contract(NamedTuple):
    """How one kind of runner uses a program. A result is pickled with it, so it holds no lambda and no sample.

    Attributes:
        load: Makes a runner of a program's bytes and the files. Its `feed` takes one step of a script.
        check: Raises a ProgramError where ExecuTorch's own runner would not do what that one does.
        describe: Makes the report, from the program, its files, and the scripts with their scores.
        bar: Beyond it, a program is ruined.
    """

    load: Callable[[bytes, Files], Any]
    check: Callable[[Any, Program, Files, Sequence[Script]], None] = _check_nothing
    describe: Callable[[Program, Files, Sequence[Script], Scores], Report] = _plain_report
    bar: Bar = Bar()


@dataclass
class Task:
    """It does not hold the model, whose memory is thus free while the program is built.

    Attributes:
        graphs: By the names of their methods.
        dataset: The samples that the engine gets for them.
        truth: A runner's calls with the model's own answers, which the program is verified on.
        scripts: The samples that only the report and the bar see.
        constants: The values that the runner asks the program for.
        notes: What the report tells the author of an app.
        cut: Makes the runner's methods, where those are not the converted graphs themselves.
    """

    graphs: dict[str, TaskGraph]
    dataset: Dataset
    truth: Truth
    scripts: Sequence[Script]
    contract: Contract
    constants: Mapping[str, Any] = field(default_factory=dict)
    files: Files = field(default_factory=dict)
    notes: Sequence[str] = ()
    cut: Callable[[Mapping[str, Method]], Mapping[str, Method]] | None = None

    @property
    def planned(self) -> dict[str, GraphModule]:
        return {name: graph.captured.graph for name, graph in self.graphs.items()}
