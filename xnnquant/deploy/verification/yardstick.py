"""`Yardstick`: the one measure, set up with what the model answered and what its graphs show."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch.fx import GraphModule

from xnnquant.capture.reference import Outputs
from xnnquant.deploy.simulation import simulate, simulate_a_rival, simulate_float_noise
from xnnquant.engine.measure import answers, bar
from xnnquant.engine.measure.comparison import Answers, Measure
from xnnquant.engine.measure.errors import OutputError
from xnnquant.engine.measure.forms import Flow, Form
from xnnquant.runtime.targets import Call

Forms = Mapping[str, Sequence[Form]]  # of each method's outputs


class Yardstick:
    """For one sequence of calls. The `graphs` answer as the model does, and show which of its answers are firm."""

    def __init__(
        self, forms: Forms, graphs: Mapping[str, GraphModule], calls: Sequence[Call], expected: Sequence[Outputs]
    ) -> None:
        self.calls, self._forms, self._graphs = calls, forms, graphs
        self.has_random_outputs = any(form.is_random for own in forms.values() for form in own)
        self._methods = [call.method for call in calls]
        self.measure = Measure(forms, self._methods, self._with_random_outputs_of(graphs, expected))

    def errors(self, results: Answers, converted: Mapping[str, GraphModule] | None = None) -> list[OutputError]:
        """Of results for the first calls.

        The runtime draws other random numbers than the model. The `converted` graphs can draw the same, and then
        stand in for it. Without them, a random output shows only what is beyond the model's own variation.
        """
        if converted:
            errors = self.measure.errors(self._with_random_outputs_of(converted, results))
            errors = [replace(each, form=replace(each.form, is_random=False)) for each in errors]
            if any(each.is_empty for each in errors):
                errors += self._errors_before_the_choices(converted, self.calls[: len(results)])
            return errors
        errors = self.measure.errors(results)
        steady = [
            bar.without_own_noise(each, self._rivals_of(each)) if each.form.is_random else each for each in errors
        ]
        return [each for each in steady if each]

    def _errors_before_the_choices(
        self, converted: Mapping[str, GraphModule], calls: Sequence[Call]
    ) -> list[OutputError]:
        """Where nothing is selected, the outputs show nothing."""
        choices = {name: Flow(graph).last_choices() for name, graph in self._graphs.items()}
        forms = {name: [Form(f"the values before {node.name}") for node in own] for name, own in choices.items()}
        expected, actual = (
            simulate({name: answers.ending_at(graph, choices[name]) for name, graph in graphs.items()}, calls)
            for graphs in (self._graphs, converted)
        )
        return Measure(forms, self._methods, expected).errors(actual)

    def ruin(self, error: OutputError, subsets: Sequence[Sequence[int]] = ()) -> str | None:
        if bar.has_a_faint_ruined_part(error) and self._graphs:
            repeats = [each for each in self._repeats if each.name == error.name]
            error = bar.without_float_noise(error, repeats)
        return bar.ruin(error, functools.partial(self._rivals_of, error), subsets)

    @functools.cached_property
    def _repeats(self) -> list[OutputError]:
        runs = (simulate_float_noise(self._graphs, self.calls, seed) for seed in range(bar.RIVALS))
        return [error for run in runs for error in self.measure.errors(run)]

    def _rivals_of(self, error: OutputError) -> list[OutputError]:
        if not (error.form.follows_a_choice or error.form.is_random):
            return []
        return [each for each in self._rivals if each.name == error.name]

    @functools.cached_property
    def _rivals(self) -> list[OutputError]:
        runs = (simulate_a_rival(self._graphs, self.calls, seed) for seed in range(1, bar.RIVALS + 1))
        return [error for run in runs for error in self.measure.errors(run)]

    def _with_random_outputs_of(self, graphs: Mapping[str, GraphModule], results: Answers) -> Answers:
        if not self.has_random_outputs:
            return results
        merged = []
        for call, given, drawn in zip(self.calls, results, simulate(graphs, self.calls[: len(results)]), strict=False):
            outputs, forms = list(given or ()), self._forms[call.method]
            for position, form in enumerate(forms, -len(forms)):
                if form.is_random and outputs and drawn:
                    outputs[position] = drawn[position]
            merged.append(outputs)
        return merged
