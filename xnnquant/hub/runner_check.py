"""The last check of a folder: ExecuTorch's own runner must say what ours does.

The wheel for Windows lacks that runner. There its calls are made here, with the tokens of its tokenizer.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice

from torch import Tensor

from xnnquant.errors import ProgramError
from xnnquant.hub.text.generation import Generator, PromptPart
from xnnquant.hub.text.tokenizer import PROBES
from xnnquant.runtime.operators import llm_runners
from xnnquant.runtime.targets.host import HOST, Host, Reply, Turn
from xnnquant.runtime.tokenizer import RunnerTokenizer

_REPLY_TOKENS = 6
_DECOMPOSED = "Cafe\u0301"


def notes_on_the_check(runner: str) -> list[str]:
    if llm_runners():
        return []
    return [
        f"This machine's ExecuTorch has no {runner}, as on Windows. So the folder is verified by that runner's calls "
        "and with its tokenizer, and not in the runner itself."
    ]


def require_an_end(last_logits: Tensor, ends: Collection[int]) -> None:
    """For a runner that does not check the context itself."""
    if int(last_logits.argmax()) not in ends:
        raise ProgramError("The program does not end its text at the end of its context. Nothing was written.")


def verify_in_the_runner(
    program: bytes, tokenizer_json: str, generator: Generator, picture: Tensor | None = None, host: Host = HOST
) -> None:
    """With prose, code, accents and other scripts, as first prompts and as the turns of a chat."""
    if picture is None:
        if generator.chunk < generator.context:
            require_an_end(generator.logits([0], generator.context), generator.ends)
        chats = [_chat(generator, PROBES, [])]
        chats += [_chat(generator, [probe], []) for probe in (*PROBES[1:], _DECOMPOSED)]
    else:
        chats = [_chat(generator, PROBES, [picture]), _chat(generator, PROBES[::-1], [])]
    sent = [[turn for turn, _ in chat] for chat in chats]
    if llm_runners():
        generator.unload()  # that runner loads the program too
        replies = host.chat(program, tokenizer_json, sent)
    else:
        tokenizer = RunnerTokenizer(tokenizer_json)
        replies = [list(_replies_by_calls(generator, tokenizer, turns)) for turns in sent]
    for (turn, expected), found in zip(chain(*chats), chain(*replies), strict=True):
        if found != expected:
            text = "".join(part if isinstance(part, str) else "[picture]" for part in turn.prompt)
            raise ProgramError(
                f"ExecuTorch's {generator.RUNNER} reads {text!r} as {found.prompt_tokens} tokens, and says "
                f"{found.text!r}. With transformers' {expected.prompt_tokens} tokens, the program says "
                f"{expected.text!r}. Nothing was written."
            )


def _replies_by_calls(generator: Generator, tokenizer: RunnerTokenizer, turns: Sequence[Turn]) -> Iterator[Reply]:
    """What the runner would say in one chat. It does not keep a reply's last token."""
    position = 0
    for prompt, most in turns:
        start = position
        for item in prompt if isinstance(prompt, list) else [prompt]:
            part: PromptPart = tokenizer.encode(item) if isinstance(item, str) else item
            logits, count = generator.feed_part(part, position)
            position += count
        if not most:
            yield Reply("", 0)
            continue
        counted = position if generator.COUNTS_EARLIER_TURNS else position - start
        said = [int(logits.argmax())]
        while len(said) < most and said[-1] not in generator.ends:
            said.append(int(generator.logits(said[-1:], position).argmax()))
            position += 1
        yield Reply(tokenizer.decode(said), counted)


def _chat(generator: Generator, texts: Sequence[str], pictures: list[Tensor]) -> list[tuple[Turn, Reply]]:
    """As many turns as fit, each with the reply that the runner must give."""
    turns: list[tuple[Turn, Reply]] = []
    position = 0
    for text in texts:
        longest = min(generator.context - position - 2, generator.longest_prompt)
        sent, prompt = generator.app_turn(text, pictures, is_first=not position)
        while len(prompt.tokens) > longest:
            text = text[: len(text) // 2]
            if not text:
                return turns
            sent, prompt = generator.app_turn(text, pictures, is_first=not position)
        end = position + len(prompt.tokens)
        pieces = _whole_pieces(generator, generator.greedy_after(prompt, position), generator.context - end - 1)
        counted = end if generator.COUNTS_EARLIER_TURNS else len(prompt.tokens)
        turns.append((Turn(sent, len(pieces)), Reply("".join(pieces), counted if pieces else 0)))
        position = end + max(len(pieces) - 1, 0)
    return turns


def _whole_pieces(generator: Generator, tokens: Iterator[int], room: int) -> list[str]:
    """The start of a reply. It is cut before a part of a character, which Python's runner cannot pass on."""
    pieces = []
    for token in islice(tokens, min(room, _REPLY_TOKENS)):
        piece = generator.tokenizer.backend_tokenizer.decode([token], False)
        if not piece or "\ufffd" in piece:
            break
        pieces.append(piece)
        if token in generator.ends:
            break
    return pieces
