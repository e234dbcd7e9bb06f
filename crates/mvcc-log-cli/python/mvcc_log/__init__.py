"""Read a Turso database's changes, and restore it from a backup.

    for transaction in mvcc_log.changes("app.db", snapshot=True, follow=True, position_file="search.position"):
        for change in transaction.changes:
            print(change.op, change.table, change.rowid, change.row, change.old_row)

The work is done by the `mvcc-log` binary, in a child process. That is on purpose: a process loses its POSIX lock on a
file when it closes any descriptor of it, so reading the database's files here would take the engine's lock away.
"""

from ._child import binary_path
from ._errors import CorruptError, EncryptionKeyError, Error, GapError, UsageError
from ._events import Change, Header, RawText, Row, SchemaChange, Value
from ._past import Version, history, query, undo
from ._restore import Restored, restore
from ._stream import Stream, changes
from ._transaction import Changes, Transaction

__all__ = [
    "Change",
    "Changes",
    "CorruptError",
    "EncryptionKeyError",
    "Error",
    "GapError",
    "Header",
    "RawText",
    "Restored",
    "Row",
    "SchemaChange",
    "Stream",
    "Transaction",
    "UsageError",
    "Value",
    "Version",
    "binary_path",
    "changes",
    "history",
    "query",
    "restore",
    "undo",
]
