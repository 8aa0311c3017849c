"""Every refusal and warning. A message names the module, the cause and the fix."""

import contextlib
import difflib
import inspect
import os
import warnings
from collections.abc import Iterable, Iterator


class XnnquantError(Exception):
    """The base of every error that xnnquant raises on purpose."""


class ConfigError(XnnquantError):
    """A config, selector or option that cannot be honoured."""


class ModelError(XnnquantError):
    """A model, or inputs to it, that cannot be used as given."""


class CalibrationError(XnnquantError):
    """Calibration data that is missing or unusable."""


class ProgramError(XnnquantError):
    """A program that does not lower, does not load, or disagrees with its graph."""


class FileFormatError(XnnquantError):
    """A recipe, saved state, checkpoint or data file that cannot be read or written."""


class XnnquantWarning(UserWarning):
    """The result is usable, but may not be what was meant."""


def warn(message: str) -> None:
    """Warn at the user's line, however deep inside xnnquant and torchao the cause was found."""
    libraries = (os.path.dirname(__file__) + os.sep, f"{os.sep}torchao{os.sep}", f"{os.sep}torch{os.sep}")
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and any(part in frame.f_code.co_filename for part in libraries):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, XnnquantWarning, stacklevel=level)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", XnnquantWarning)
        yield


def closest(word: str, candidates: Iterable[str], count: int = 3) -> str:
    """The candidates most like `word`, quoted for a message."""
    spelled = sorted(set(candidates))
    nearest = difflib.get_close_matches(word.lower(), sorted({each.lower() for each in spelled}), n=count, cutoff=0)
    matches = [each for lowered in nearest for each in spelled if each.lower() == lowered][:count]
    return ", ".join(map(repr, matches)) or "none"


def summary(error: BaseException, limit: int = 500) -> str:
    """Another library's error, on one line."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:limit]}{'...' if len(text) > limit else ''}"
