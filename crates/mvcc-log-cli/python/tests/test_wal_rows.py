"""Random workloads in WAL mode, judged by each engine's own SELECTs. MVCC_LOG_SEEDS is a count, or a range like 7..8."""

import os
import pickle
import random
import re
import sqlite3
import subprocess
import sys
from typing import Any

import pytest

import mvcc_log

import wal_workload
from support import run

STEPS = 40
FIRST, _, END = os.environ.get("MVCC_LOG_SEEDS", "8").rpartition("..")


def columns_in(sql):
    db = sqlite3.connect(":memory:")
    db.execute(sql)
    return wal_workload.columns(db, f"'{wal_workload.tables(db)[0]}'")


def altered(rows, old, new):
    """Each column of the workload has a name of its own, and an added one the default 7."""
    gone, added = [name for name in old if name not in new], [name for name in new if name not in old]
    former = {name: old[at] for at, name in enumerate(new) if name in added and at < len(old) and old[at] in gone}
    return {rowid: {name: row.get(former.get(name, name), 7) for name in new} for rowid, row in rows.items()}


def is_moved_or_filled(change, engine):
    """VACUUM gives rows with no INTEGER PRIMARY KEY new rowids, and Turso's writes out the defaults of added columns."""
    return "id" not in (change.key or {}) or (engine == "turso" and change.row == change.old_row and [*change.row.values()][-1] == 7)


def fold(tables, transaction):
    """Applies a transaction as a strict consumer would."""
    schema = [change for change in transaction.schema_changes if change.type == "table"]
    earlier = {change.name: tables.pop(change.old_name or change.name) for change in schema if change.action != "create"}
    for change in schema:
        if change.action == "alter":
            tables[change.name] = altered(earlier[change.name], columns_in(change.old_sql), columns_in(change.sql))
        elif change.action == "create":
            tables[change.name] = {}
    for change in transaction.changes:
        old = tables[change.table].pop(change.rowid, None)
        assert (old is None) == (change.op == "insert")
        assert schema or change.old_row == old
        assert change.key is None or None not in change.key.values()
        if change.op != "delete":
            tables[change.table][change.rowid] = change.row


@pytest.mark.parametrize("seed", range(int(FIRST or 0), int(END)))
@pytest.mark.parametrize("engine", ["sqlite", "turso"])
def test_restores_events_and_replicas_equal_the_engines_own_rows(engine, seed, tmp_path, monkeypatch):
    path, archive, out = tmp_path / "app.db", tmp_path / "archive", tmp_path / "states"
    if wal_workload.is_encrypted(engine, seed):
        monkeypatch.setenv("MVCC_LOG_KEY", wal_workload.KEY)
    application = [sys.executable, wal_workload.__file__, engine, str(path), str(seed), str(STEPS), str(out)]
    backup = subprocess.run([mvcc_log.binary_path(), "backup", path, archive, "--", *application], capture_output=True, text=True)
    if re.search("Traceback|panicked at core", backup.stderr) and engine == "turso":
        pytest.skip("the engine has failed by itself")
    assert (backup.returncode, backup.stderr) == (0, "")
    states, positions = pickle.loads(out.read_bytes()), {}
    tables: dict[str, Any] = {}
    for transaction in mvcc_log.changes(archive, before_images=True):
        is_vacuum = not transaction.schema_changes and all(change.table != "step" for change in transaction.changes)
        assert not is_vacuum or all(is_moved_or_filled(change, engine) for change in transaction.changes)
        fold(tables, transaction)
        number = next((row["number"] for row in tables.get("step", {}).values()), -1)
        if number >= 0 and number not in positions:
            assert tables == states[number], f"step {number}"
            positions[number] = transaction.position
    assert len(positions) > STEPS / 2

    early, late = sorted(random.Random(seed).sample(sorted(positions), 2))
    for number in (early, late):
        mvcc_log.restore(archive, tmp_path / f"{number}.db", until=positions[number])
        restored = wal_workload.connect(engine, tmp_path / f"{number}.db", seed)
        assert wal_workload.contents(restored) == states[number]
        assert engine == "turso" or restored.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        restored.close()
        run("replicate", archive, tmp_path / "replica.db", "--until", positions[number])
    run("replicate", archive, tmp_path / "replica.db")
    assert wal_workload.contents(sqlite3.connect(tmp_path / "replica.db")) == states[-1]
    mvcc_log.restore(archive, tmp_path / "last.db")
    assert wal_workload.is_encrypted(engine, seed) or (tmp_path / "last.db").read_bytes() == path.read_bytes()
    run("verify", archive)
