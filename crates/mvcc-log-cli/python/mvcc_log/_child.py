"""Runs the binary, and reads what it prints."""

import functools
import importlib.metadata
import json
import logging
import os
import subprocess
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from datetime import datetime
from pathlib import Path

from ._errors import BY_EXIT_CODE, Error, UsageError
from ._waiting import Call, Readable, Steps, Wait, blocking

StrPath = str | os.PathLike[str]
Option = bool | int | StrPath | datetime | Iterable[str] | None

READ_SIZE = 64 * 1024
logger = logging.getLogger("mvcc_log")


@functools.cache
def binary_path() -> Path:
    """The `mvcc-log` binary that was installed with this package, whether or not it is on the PATH."""
    recorded = [Path(str(file.locate())) for file in importlib.metadata.files("mvcc-log") or [] if file.name == "mvcc-log"]
    # `pip install --target` moves the binary after it has recorded its place.
    for path in [Path(__file__).parent.parent / "bin" / "mvcc-log", *recorded]:
        if path.is_file():
            return path.resolve()
    raise Error("the mvcc-log binary is missing; install the package again")


def flags(**options: Option) -> list[str]:
    """Keyword arguments as the command's long options."""
    words = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if value is None or isinstance(value, bool):
            words += [flag] if value else []
        elif isinstance(value, datetime):
            # Without a zone it is left to the command, which refuses a local time that is ambiguous.
            words.append(f"{flag}={value.isoformat()}")
        elif isinstance(value, os.PathLike):
            words.append(f"{flag}={os.fspath(value)}")
        else:
            words += [f"{flag}={item}" for item in ([value] if isinstance(value, str | int) else value)]
    return words


def secrets(key: str | bytes | None, hash_key: str | None = None) -> dict[str, str]:
    """Keys go in the child's environment, since every user of the machine can read its arguments."""
    variables = {"MVCC_LOG_KEY": key.hex() if isinstance(key, bytes) else key, "MVCC_LOG_HASH_KEY": hash_key}
    return {name: value for name, value in variables.items() if value is not None}


class Child:
    """A run of the binary. Its output is read only on demand, so a slow consumer fills the pipe and stops it."""

    def __init__(self, arguments: list[str], variables: Mapping[str, str]) -> None:
        self._process = subprocess.Popen(
            [binary_path(), "--log-format=json", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, **variables},
            # Ctrl-C is for the consumer, which then ends the child.
            start_new_session=True,
        )
        self._lines: deque[bytes] = deque()
        self._unfinished: list[bytes] = []
        self._complaints: deque[str] = deque(maxlen=20)
        self._is_closed = False
        self._listener = threading.Thread(target=self._listen, name="mvcc-log messages", daemon=True)
        self._listener.start()

    def line(self) -> Generator[Wait, None, bytes | None]:
        """The next whole line, or None after a run that succeeded. Once it has raised, it does so every time."""
        assert self._process.stdout
        self._require_open()
        while not self._lines:
            yield Readable(self._process.stdout.fileno())
            self._require_open()
            chunk = os.read(self._process.stdout.fileno(), READ_SIZE)
            if not chunk:
                yield Call(self._wait)
                self._require_success()
                return None
            *ended, rest = chunk.split(b"\n")
            if ended:
                ended[0] = b"".join([*self._unfinished, ended[0]])
                self._unfinished.clear()
            self._lines.extend(ended)
            self._unfinished.append(rest)
        return self._lines.popleft()

    def close(self, *, gently: bool = False) -> None:
        """Ends the process and waits for it. One that writes files is asked `gently`, so that it can remove them."""
        assert self._process.stdin
        assert self._process.stdout
        self._is_closed = True
        if gently:
            self._process.terminate()
        else:
            self._process.kill()
        self._process.wait()
        self._process.stdin.close()
        self._process.stdout.close()

    def _wait(self) -> None:
        self._process.wait()
        self._listener.join()

    def _require_open(self) -> None:
        if self._is_closed:
            raise UsageError("the stream is closed; read a large transaction's changes inside the loop that gave it")

    def _require_success(self) -> None:
        code = self._process.returncode
        if code != 0:
            ending = f"mvcc-log was killed by signal {-code}" if code < 0 else f"mvcc-log exited with {code}"
            raise BY_EXIT_CODE.get(code, Error)("\n".join(self._complaints).strip() or ending)

    def _listen(self) -> None:
        assert self._process.stderr
        with self._process.stderr as lines:
            for line in lines:
                text = line.decode(errors="replace").rstrip()
                # What the command says of its arguments is plain text.
                record = json.loads(text) if text.startswith("{") and text.endswith("}") else {"level": "ERROR", "message": text}
                if record["level"] == "ERROR":
                    self._complaints.append(record["message"])
                else:
                    logger.log(logging.WARNING if record["level"] == "WARN" else logging.INFO, "%s", record["message"])


def lines_of(arguments: list[str], key: str | bytes | None, *, gently: bool = False) -> Iterator[bytes]:
    """Each line that a run prints. The run begins with the first one that is asked for, and ends with the loop."""

    def steps() -> Steps[bytes]:
        while (line := (yield from child.line())) is not None:
            yield line

    child = Child(arguments, secrets(key))
    try:
        yield from blocking(steps())
    finally:
        child.close(gently=gently)
