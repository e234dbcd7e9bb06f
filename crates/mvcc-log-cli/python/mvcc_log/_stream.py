"""`changes`: a source's transactions, and the position file that follows the consumer."""

import functools
import json
import os
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import Literal

from . import _position
from ._child import Child, StrPath, flags, secrets
from ._errors import Error, UsageError
from ._transaction import Transaction, read_transaction
from ._waiting import Call, Steps, Suspending, blocking


class Stream:
    """Transactions, for one `for` or `async for`. The child starts with the first of them, and ends with the loop."""

    def __init__(self, steps: Steps[Transaction]) -> None:
        self._steps = steps
        self._is_taken = False

    def __iter__(self) -> Iterator[Transaction]:
        return blocking(self._take())

    def __aiter__(self) -> AsyncIterator[Transaction]:
        return Suspending(self._take())

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the child, for a consumer that keeps an iterator instead of running a loop."""
        self._is_taken = True
        self._steps.close()

    def _take(self) -> Steps[Transaction]:
        if self._is_taken:
            raise UsageError("a stream serves one loop; call changes() again")
        self._is_taken = True
        return self._steps


def changes(
    source: StrPath,
    *,
    snapshot: bool = False,
    follow: bool = False,
    position_file: StrPath | None = None,
    start: str | None = None,
    since: datetime | str | None = None,
    until: str | None = None,
    on_gap: Literal["fail", "snapshot"] = "fail",
    archive: StrPath | None = None,
    tables: Iterable[str] = (),
    exclude: Iterable[str] = (),
    before_images: bool = False,
    include_columns: Iterable[str] = (),
    exclude_columns: Iterable[str] = (),
    show_columns: Iterable[str] = (),
    as_stored: bool = False,
    hash_columns: Iterable[str] = (),
    hash_key: str | None = None,
    hash_key_file: StrPath | None = None,
    key: str | bytes | None = None,
    key_file: StrPath | None = None,
    cipher: str | None = None,
    archive_key_file: StrPath | None = None,
    single_writer: bool = False,
    poll_ms: int | None = None,
) -> Stream:
    """The transactions of a database, a log or an archive. The options are those of `mvcc-log changes`.

    `start` is its `--from`: a position, or "now". A `position_file` that exists overrules `snapshot`, `start` and `since`.
    It is written when the loop comes back for more, so a transaction that was left by `break`, an exception or a crash comes again.
    """
    beginning = flags(snapshot=snapshot, since=since, **{"from": start})
    options = flags(
        follow=follow,
        until=until,
        on_gap=on_gap,
        archive=archive,
        times=archive is not None or os.path.isdir(source) or "://" in os.fspath(source),
        table=tables,
        exclude=exclude,
        before_images=before_images,
        include_column=include_columns,
        show_column=show_columns,
        as_stored=as_stored,
        exclude_column=exclude_columns,
        hash_column=hash_columns,
        hash_key_file=hash_key_file,
        key_file=key_file,
        archive_key_file=archive_key_file,
        cipher=cipher,
        single_writer=single_writer,
        poll=poll_ms,
    )
    file = None if position_file is None else Path(position_file).resolve()

    def steps() -> Steps[Transaction]:
        saved = None if file is None else _position.load(file)
        place = beginning if saved is None else [f"--from={saved}"]
        arguments = ["changes", "--begins", "--checkpoints", "--watch-stdin", *place, *options, "--", os.fspath(source)]
        with closing(Child(arguments, secrets(key, hash_key))) as child:
            yield from _transactions(child, file)
        if follow and until is None:
            raise Error("mvcc-log was stopped by a signal while it was following")

    return Stream(steps())


def _transactions(child: Child, position_file: Path | None) -> Steps[Transaction]:
    gap = None
    while (line := (yield from child.line())) is not None:
        event = json.loads(line)
        if event["op"] == "gap":
            gap = event["reason"]
            continue
        if event["op"] == "begin":
            yield from read_transaction(event, gap, child)
            gap = None
        # A checkpoint moves the position too, since it cuts the log that the last one was in.
        if position_file is not None:
            yield Call(functools.partial(_position.save, position_file, event["position"]))
