"""ExecuTorch's `MultimodalRunner` in this process, with tokens in place of text.

Python's binding fails on a token that is only a part of a character. So the runner gets a tokenizer that writes each
token as its number, and the caller does the decoding.
"""

import json
import tempfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from torch import Tensor

from xnnquant.errors import ProgramError, XnnquantError, summary
from xnnquant.runtime.operators import llm_runners, load_llm_kernels
from xnnquant.runtime.stack import executorch_at_least, executorch_release


def require_a_release_for_pictures() -> None:
    if not executorch_at_least("1.6"):
        raise XnnquantError(
            f"Pictures need executorch 1.6, and {executorch_release()} is installed. Run: pip install 'executorch>=1.6'"
        )


class TokenRunner:
    def __init__(self, program: bytes | Path, vocabulary: int) -> None:
        require_a_release_for_pictures()
        self._module = llm_runners()
        load_llm_kernels()
        self._folder = tempfile.TemporaryDirectory()  # the runner reads each method only when it needs it
        if isinstance(program, bytes):
            Path(self._folder.name, "model.pte").write_bytes(program)
            program = Path(self._folder.name, "model.pte")
        model = {"type": "BPE", "vocab": {str(token): token for token in range(vocabulary)}, "merges": []}
        (numbers := Path(self._folder.name, "tokenizer.json")).write_text(
            json.dumps({"added_tokens": [], "model": model})
        )
        self._runner = self._module.MultimodalRunner(str(program), str(numbers))

    def generate(
        self, parts: Sequence[list[int] | Tensor], most: int, ends: Collection[int], on_token: Callable[[int], object]
    ) -> None:
        """The likeliest tokens after a new prompt of tokens and pictures, up to an end, which is not passed on."""
        module, has_ended = self._module, False

        def take(number: str) -> None:
            nonlocal has_ended
            if has_ended := has_ended or int(number) in ends:
                self._runner.stop()  # by itself it goes on after a first token that is an end
            else:
                on_token(int(number))

        inputs = [
            module.make_image_input(each) if isinstance(each, Tensor) else module.make_token_input(each)
            for each in parts
        ]
        # A warm-up is a run like any other, except that it prints nothing.
        config = module.GenerationConfig(echo=False, max_new_tokens=most, temperature=0, warming=True)
        self._runner.reset()
        try:
            self._runner.generate(inputs, config, take)
        except RuntimeError as error:
            raise ProgramError(f"ExecuTorch's MultimodalRunner failed on this program. {summary(error)}") from error
