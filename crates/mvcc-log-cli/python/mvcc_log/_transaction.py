"""A transaction, whose rows are in memory if they are few and still in the pipe if they are many."""

import json
from collections.abc import AsyncIterator, Generator, Iterator
from dataclasses import dataclass
from datetime import datetime

from ._child import Child
from ._errors import Error, UsageError
from ._events import Change, Event, Header, SchemaChange, change_of, schema_change_of, time_of
from ._waiting import Steps, Suspending, Wait, blocking

# A transaction is read ahead until its rows' events come to this many bytes.
MAX_HELD_BYTES = 4 * 1024 * 1024
TOO_LARGE = "this transaction is too large to be kept; read its changes once, before taking the next transaction"


class Changes:
    """A transaction's rows, for `for` or `async for`. Those of a large one can be read only once, before the next one."""

    def __init__(self, child: Child) -> None:
        self._child = child
        self._schema: list[SchemaChange] = []
        self._header: Header | None = None
        self._held: list[Change] = []
        self._is_committed = False
        self._is_streamed = False
        self._is_cut_short = False
        self._failure: Error | None = None

    def __iter__(self) -> Iterator[Change]:
        return blocking(self._steps())

    def __aiter__(self) -> AsyncIterator[Change]:
        return Suspending(self._steps())

    def _steps(self) -> Steps[Change]:
        if self._is_streamed or self._is_cut_short:
            raise UsageError(TOO_LARGE)
        if self._is_committed:
            yield from self._held
            return
        self._is_streamed = True
        yield from self._held
        self._held = []
        while not self._is_committed:
            change, _ = yield from self._read()
            if change:
                yield change
        if self._is_cut_short:
            raise UsageError(TOO_LARGE)

    def _read_ahead(self) -> Generator[Wait, None, None]:
        held_bytes = 0
        while not self._is_committed and held_bytes < MAX_HELD_BYTES:
            change, size = yield from self._read()
            if change:
                self._held.append(change)
                held_bytes += size

    def _skip_rest(self) -> Generator[Wait, None, None]:
        while not self._is_committed:
            change, _ = yield from self._read()
            self._is_cut_short |= change is not None

    def _read(self) -> Generator[Wait, None, tuple[Change | None, int]]:
        """Takes one event. A failure lasts, so that a consumer which catches it cannot get past the transaction."""
        if self._failure:
            raise self._failure
        try:
            line = yield from self._child.line()
            if line is None:
                raise Error("mvcc-log ended within a transaction")
            return self._take(json.loads(line)), len(line)
        except Error as failure:
            self._failure = failure
            raise

    def _take(self, event: Event) -> Change | None:
        match event["op"]:
            case "commit":
                self._is_committed = True
            case "schema":
                self._schema.append(schema_change_of(event))
            case "header":
                self._header = Header(event["user_version"], event["application_id"])
            case _:
                return change_of(event)
        return None


@dataclass(frozen=True, slots=True)
class Transaction:
    """One commit, or a snapshot."""

    position: str
    """Give it as `start` to go on after this transaction."""
    commit_ts: int
    time: datetime | None
    """When a backup saw the commit, if the source is an archive or has one."""
    meta: dict[str, str]
    snapshot: bool
    """This is the whole database, so forget what came before."""
    gap: str | None
    """Why changes were missed, on the snapshot that makes up for them."""
    schema_changes: list[SchemaChange]
    """They take effect before the rows. A dropped table's rows give no change."""
    changes: Changes

    @property
    def header(self) -> Header | None:
        """The header, if the transaction logged it. It comes last, so read the changes first."""
        if not self.changes._is_committed:
            raise UsageError("the header of a large transaction is known only after its changes have been read")
        return self.changes._header


def read_transaction(begin: Event, gap: str | None, child: Child) -> Steps[Transaction]:
    """Gives the transaction that `begin` starts, and returns once the consumer is back and its commit has been read."""
    rows = Changes(child)
    yield from rows._read_ahead()
    yield Transaction(begin["position"], begin["commit_ts"], time_of(begin), begin["meta"], begin["snapshot"], gap, rows._schema, rows)
    yield from rows._skip_rest()
