"""`restore`: a database from an archive."""

import json
import os
from dataclasses import dataclass
from datetime import datetime

from ._child import StrPath, flags, lines_of
from ._events import time_of


@dataclass(frozen=True, slots=True)
class Restored:
    """The last commit that a restored database has."""

    position: str
    commit_ts: int
    time: datetime | None


def restore(
    archive: StrPath,
    out: StrPath,
    *,
    at: datetime | str | None = None,
    until: str | None = None,
    before: str | None = None,
    if_missing: bool = False,
    if_archived: bool = False,
    force: bool = False,
    dry_run: bool = False,
    key: str | bytes | None = None,
    key_file: StrPath | None = None,
    cipher: str | None = None,
    archive_key_file: StrPath | None = None,
) -> Restored | None:
    """Writes a database that Turso opens, as `mvcc-log restore` does. None means that `if_missing` or `if_archived` said not to."""
    options = flags(at=at, until=until, before=before, if_missing=if_missing, if_archived=if_archived, force=force, dry_run=dry_run)
    options += flags(key_file=key_file, cipher=cipher, archive_key_file=archive_key_file)
    arguments = ["restore", "--json", *options, "--", os.fspath(archive), os.fspath(out)]
    reports = [json.loads(line) for line in lines_of(arguments, key, gently=True)]
    return Restored(reports[0]["position"], reports[0]["commit_ts"], time_of(reports[0])) if reports else None
