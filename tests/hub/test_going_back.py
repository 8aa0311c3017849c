"""A call before the end of the last one gives the logits of the text up to there, or fails and changes nothing."""

import random

import pytest
import torch

from tests.hub.kit import END_OF_TEXT, quantized, tiny_model
from tests.kit import sqnr
from xnnquant import ProgramError
from xnnquant.graph.attributes import state_of
from xnnquant.hub.text import cached, graphs, kv_cache
from xnnquant.runtime.summary import summarize

CONTEXT, CHUNK, REACH = 64, 8, 12
FORGETFUL = ["lfm2", "qwen3_5_text", "gemma3_text"]


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    """Rings then wrap within a short text."""
    monkeypatch.setattr(graphs, "LONGEST_CHUNK", CHUNK)
    monkeypatch.setattr(kv_cache, "WINDOW_REACH", REACH)


class Chat:
    """An app's side of it. `step` takes tokens and a position, and gives the last token's logits."""

    def __init__(self, step):
        self.step, self.tokens = step, []

    def say(self, count, at=None):
        """New tokens, in one call. By default they follow all the others."""
        at = len(self.tokens) if at is None else at
        new = torch.randint(256, [count]).tolist()
        logits = self.step(new, at)
        self.tokens = self.tokens[:at] + new
        return logits

    def decode(self, count):
        for _ in range(count):
            self.say(1)


@torch.no_grad()
def in_pytorch(family):
    """A chat, and a function that holds its logits to those that the model gives for its whole text."""
    model = tiny_model(family)
    plain = tiny_model(family)
    plain.load_state_dict(model.state_dict())
    cached.use_state(model)
    stepper = cached.CachedModel(model.requires_grad_(False), CONTEXT, CHUNK, END_OF_TEXT)
    chat = Chat(lambda tokens, at: stepper(torch.tensor([tokens]), torch.tensor([at]))[0, -1])

    def assert_right(logits):
        expected = plain(torch.tensor([chat.tokens]), use_cache=False).logits[0, -1]
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)

    return chat, assert_right


@pytest.mark.parametrize("family", ["llama", *FORGETFUL])
def test_no_order_of_calls_gives_a_wrong_answer(family):
    chat, assert_right = in_pytorch(family)
    draw = random.Random(0)
    gone_back = failed = 0
    for _ in range(150):
        end = len(chat.tokens)
        at = draw.choice([end] * 6 + [max(end - draw.randint(1, 4), 0), draw.randint(0, end)])
        count = draw.choice([1, 1, draw.randint(2, CHUNK)])
        try:
            logits = chat.say(count, at)
        except (IndexError, RuntimeError):
            assert 0 < at < end
            failed += 1
            continue
        if len(chat.tokens) > CONTEXT:
            assert logits.argmax() == END_OF_TEXT
            assert_right(chat.say(CHUNK, 0))
        else:
            assert_right(logits)
            gone_back += 0 < at < end
    assert gone_back >= 5
    assert bool(failed) == (family in FORGETFUL)


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5_text"])
@pytest.mark.parametrize("place", ["before the user", "after the user", "after the header", "before the last token"])
def test_a_recurrence_goes_back_over_a_reply_of_any_length(family, place):
    chat, assert_right = in_pytorch(family)
    chat.say(4)
    chat.decode(3)
    places = {"before the user": 7, "after the user": 12, "after the header": 14, "before the last token": 53}
    chat.say(5)
    chat.say(2)
    chat.decode(40)
    assert_right(chat.say(1, places[place]))
    assert_right(chat.say(3))


@pytest.mark.parametrize(("family", "reach"), [("lfm2", CHUNK), ("gemma3_text", REACH)])
def test_a_ring_goes_back_into_a_prompt_as_far_as_it_reaches(family, reach):
    chat, assert_right = in_pytorch(family)
    for _ in range(6):
        chat.say(7)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        chat.say(1, 42 - reach - 1)
    assert_right(chat.say(1, 42 - reach))


def test_a_window_that_has_not_wrapped_goes_back_anywhere(monkeypatch):
    monkeypatch.setattr(kv_cache, "WINDOW_REACH", CONTEXT)
    chat, assert_right = in_pytorch("gemma3_text")
    for _ in range(7):
        chat.say(CHUNK)
    assert_right(chat.say(2, 3))


@pytest.mark.parametrize("family", ["llama", *FORGETFUL])
def test_a_prompt_that_overruns_the_context_can_be_dropped(family):
    chat, assert_right = in_pytorch(family)
    for _ in range(10):
        chat.say(6)
    assert chat.say(CHUNK).argmax() == END_OF_TEXT
    assert_right(chat.say(2, 60))


@pytest.mark.parametrize("family", ["lfm2", *(pytest.param(each, marks=pytest.mark.slow) for each in FORGETFUL[1:])])
def test_a_program_drops_a_reply_and_fails_where_it_cannot(family, tmp_path):
    model = tiny_model(family)
    result = quantized(model, context=CONTEXT)
    result.save(tmp_path)
    step = result._runner.logits
    text, reply, next_turn = torch.randint(256, [30]), torch.randint(256, [REACH]), [7, 8]
    step(text, 0)
    expected = step(next_turn, len(text))

    step(text, 0)
    for position, token in enumerate(reply.tolist(), len(text)):
        step([token], position)
    with pytest.raises(ProgramError, match="failed"):
        step(next_turn, 3)
    assert sqnr(expected, step(next_turn, len(text))) > 80

    # A token costs no copy of a whole ring, or of all the saved states.
    state = state_of(result._program.graphs["forward"])
    written = [each for each in state.values() if each.is_floating_point()]
    assert summarize(result.to_pte()).operators_outside["aten::index_put_"] == len(written)
    if family == "gemma3_text":
        slots = [each[0].numel() // model.config.head_dim for each in written]  # some keys are stored transposed
        assert sorted(slots) == [5 - 1 + REACH] * 2 + [CONTEXT] * 2
        assert {each.dtype for each in written} == {torch.float16}
