"""`query`, `history` and `undo`, judged by the engine."""

import pytest

import mvcc_log
from mvcc_log import history, query, undo


def test_a_bad_update_is_found_and_undone(db, path):
    db.execute("CREATE TABLE who(name)")
    db.executescript("BEGIN; UPDATE notes SET body = 'x' WHERE rowid = 1; INSERT INTO who VALUES('deploy'); COMMIT")
    born, changed = history(path, "notes", rowid=1, meta_table="who")
    assert (born.meta, changed.meta, changed.change.old_row) == ({}, {"name": "deploy"}, {"id": 1, "body": "a"})
    select = "SELECT body, x'00' AS blob FROM notes WHERE rowid = 1"
    assert list(query(path, select, before=changed.position)) == [{"body": "a", "blob": b"\0"}]
    for statement in undo(path, changed.position, tables=["notes"]):
        db.execute(statement)
    assert db.execute("SELECT body, (SELECT count(*) FROM who) FROM notes").fetchall() == [("a", 1), ("b", 1)]
    with pytest.raises(mvcc_log.Error, match="only reads"):
        list(query(path, "DELETE FROM notes"))
    with pytest.raises(mvcc_log.UsageError, match="is empty"):
        undo(path, changed.position, tables=[])


def test_text_outside_ascii_is_put_back(db, path):
    db.execute("UPDATE notes SET body = 'Zoë 日本語 🎉' || body")
    *_, kept = mvcc_log.changes(path)
    db.execute("DELETE FROM notes")
    for statement in undo(path, start=kept.position):
        db.execute(statement)
    assert db.execute("SELECT body FROM notes").fetchall() == [("Zoë 日本語 🎉a",), ("Zoë 日本語 🎉b",)]
