"""The command's JSON events as native values."""

import base64
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from ._errors import UsageError

Event = dict[str, Any]


class RawText(bytes):
    """A TEXT value that is not UTF-8, as its bytes. A BLOB is plain `bytes`."""

    def __repr__(self) -> str:
        return f"RawText({bytes(self)!r})"


Value = int | float | str | bytes | None
Row = dict[str, Value]


@dataclass(frozen=True, slots=True)
class Change:
    """What a transaction did to one row. `read` is a row of a snapshot."""

    op: Literal["read", "insert", "update", "delete"]
    table: str
    rowid: int
    key: Row | None
    """The primary key, if the table has one."""
    old_key: Row | None
    """The former key, if an update changed it."""
    row: Row | None
    """None for a delete."""
    old_row: Row | None
    """The row before an update or delete, with `before_images`."""


@dataclass(frozen=True, slots=True)
class SchemaChange:
    """A table, index, view or trigger that was created, altered or dropped."""

    action: Literal["create", "alter", "drop"]
    type: str
    name: str
    sql: str | None
    old_name: str | None
    old_sql: str | None


@dataclass(frozen=True, slots=True)
class Header:
    """The two values of the database's header that an application sets."""

    user_version: int
    application_id: int


def change_of(event: Event) -> Change:
    if "values" in event or "key_values" in event:
        raise UsageError(f"a log by itself does not tell the columns of table {event['table']!r}; give the database file")
    rows = (row_of(event.get(name)) for name in ("key", "old_key", "row", "old_row"))
    return Change(event["op"], event["table"], event["rowid"], *rows)


def schema_change_of(event: Event) -> SchemaChange:
    return SchemaChange(event["action"], event["type"], event["name"], event.get("sql"), event.get("old_name"), event.get("old_sql"))


def time_of(event: Event) -> datetime | None:
    text = event.get("time")
    return None if text is None else datetime.strptime(text, "%Y-%m-%dT%H:%M:%S.%f%z")


def row_of(columns: dict[str, Any] | None) -> Row | None:
    return None if columns is None else {name: _tagged(value) if type(value) is dict else value for name, value in columns.items()}


def _tagged(value: dict[str, str]) -> Value:
    if "real" in value:
        return float(value["real"])
    if "text_base64" in value:
        return RawText(base64.b64decode(value["text_base64"]))
    return base64.b64decode(value["base64"])
