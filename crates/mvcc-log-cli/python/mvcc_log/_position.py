"""The file in which a consumer keeps its place."""

import os
import re
import secrets
from pathlib import Path

from ._errors import UsageError

# Room for a position that names some 9,000 hidden columns, and as much as one argument can hold.
MAX_LENGTH = 120_000


def load(path: Path) -> str | None:
    """None if there is no file yet. One without a position is an error, since starting over would hide the loss."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            position = file.read(MAX_LENGTH).strip()
    except FileNotFoundError:
        if not path.parent.is_dir():
            raise UsageError(f"{path}: the position file's folder does not exist") from None
        return None
    if not re.fullmatch(r"[0-9]+-[0-9A-Za-z-]+", position):
        raise UsageError(f"{path}: this is not a position in UTF-8; remove the file to start over")
    return position


def save(path: Path, position: str) -> None:
    """After a crash the file has this position or an earlier one, and either gives every later transaction."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(6)}")
    try:
        with temporary.open("x", encoding="utf-8") as file:
            file.write(position + "\n")
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
