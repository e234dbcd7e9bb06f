"""`query`, `history` and `undo`: what a database held, and how to put it back."""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime

from ._child import StrPath, flags, lines_of
from ._errors import UsageError
from ._events import Change, Row, change_of, row_of, time_of


@dataclass(frozen=True, slots=True)
class Version:
    """What one commit did to a row."""

    change: Change
    position: str
    commit_ts: int
    time: datetime | None
    meta: dict[str, str]


def query(
    source: StrPath,
    sql: str,
    *,
    at: datetime | str | None = None,
    until: datetime | str | None = None,
    before: str | None = None,
    archive: StrPath | None = None,
    as_stored: bool = False,
    key: str | bytes | None = None,
    key_file: StrPath | None = None,
    cipher: str | None = None,
    archive_key_file: StrPath | None = None,
) -> Iterator[Row]:
    """The rows of a read-only statement, as they are found."""
    options = flags(at=at, until=until, before=before, archive=archive, as_stored=as_stored)
    options += flags(key_file=key_file, cipher=cipher, archive_key_file=archive_key_file)
    lines = lines_of(["query", "--format=json", *options, "--", os.fspath(source), sql], key)
    return (row_of(json.loads(line)) or {} for line in lines)


def history(
    source: StrPath,
    table: str,
    *primary_key: int | float | str | bytes,
    rowid: int | None = None,
    until: datetime | str | None = None,
    meta_table: str | None = None,
    archive: StrPath | None = None,
    as_stored: bool = False,
    key: str | bytes | None = None,
    key_file: StrPath | None = None,
    cipher: str | None = None,
    archive_key_file: StrPath | None = None,
) -> list[Version]:
    """Each version of one row, oldest first."""
    options = flags(rowid=rowid, until=until, meta_table=meta_table, archive=archive, as_stored=as_stored)
    options += flags(key_file=key_file, cipher=cipher, archive_key_file=archive_key_file)
    values = [value.hex() if isinstance(value, bytes) else str(value) for value in primary_key]
    events = map(json.loads, lines_of(["history", "--format=json", *options, "--", os.fspath(source), table, *values], key))
    return [Version(change_of(event), event["position"], event["commit_ts"], time_of(event), event["meta"]) for event in events]


def undo(
    source: StrPath,
    position: str | None = None,
    *,
    start: str | None = None,
    since: datetime | str | None = None,
    until: datetime | str | None = None,
    tables: Iterable[str] | None = None,
    exclude: Iterable[str] | None = None,
    overwrite: bool = False,
    archive: StrPath | None = None,
    key: str | bytes | None = None,
    key_file: StrPath | None = None,
    cipher: str | None = None,
    archive_key_file: StrPath | None = None,
) -> list[str]:
    """The statements that reverse one commit, or those after a start. Nothing is changed."""
    options = flags(table=tables)
    if tables is not None and not options:
        raise UsageError("`tables` is empty; leave it out to undo all tables")
    options += flags(**{"from": start}, since=since, until=until, exclude=exclude, overwrite=overwrite)
    options += flags(archive=archive, key_file=key_file, cipher=cipher, archive_key_file=archive_key_file)
    arguments = ["undo", *options, "--", os.fspath(source), *([] if position is None else [position])]
    statements, unfinished = [], ""
    for line in lines_of(arguments, key):
        # A name or a trigger's text may have a line break.
        unfinished += line.decode() + "\n"
        if sqlite3.complete_statement(unfinished):
            statements.append(unfinished.rstrip())
            unfinished = ""
    return statements
