"""The folder that an app gives one of ExecuTorch's runners."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from xnnquant.errors import FileFormatError, XnnquantError, summary
from xnnquant.files import PathLike, write_together

PROGRAM_FILE, TOKENIZER_FILE, TOKENIZER_CONFIG_FILE = "model.pte", "tokenizer.json", "tokenizer_config.json"
SWIFT_TOKENIZER_FILE = "tokenizer_swift.json"
_OF_A_CHECKPOINT = ("config.json", "adapter_config.json")


def check_folder(folder: PathLike, *, writes_a_tokenizer: bool = True) -> None:
    existing = next(each for each in (Path(folder), *Path(folder).absolute().parents) if each.exists())
    if not existing.is_dir():
        raise FileFormatError(f"Cannot write into {folder}, since {existing} is a file. Name a folder.")
    has_tokenizer = any(Path(folder, name).exists() for name in (TOKENIZER_FILE, TOKENIZER_CONFIG_FILE))
    if writes_a_tokenizer and has_tokenizer and any(Path(folder, name).exists() for name in _OF_A_CHECKPOINT):
        raise FileFormatError(f"{folder} holds a checkpoint, whose tokenizer would be overwritten. Name a new folder.")


@contextlib.contextmanager
def reading(folder: PathLike, advice: str) -> Iterator[None]:
    """Name a file that is missing or damaged, while the folder's files are loaded."""
    try:
        yield
    except OSError as error:
        raise FileFormatError(f"Cannot read {error.filename}: {error.strerror}. {advice}") from error
    except XnnquantError:
        raise
    except Exception as error:  # tokenizers raises nothing narrower
        raise FileFormatError(f"A file in {folder} is damaged. {advice} {summary(error, 200)}") from error


def write_folder(folder: PathLike, files: Mapping[PathLike, bytes]) -> None:
    """All of the files, which are in that folder, or none."""
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileFormatError(f"Cannot make the folder {folder}: {error.strerror}.") from error
    write_together(files)
