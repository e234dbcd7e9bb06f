"""What a stream gives, its options and its errors."""

import asyncio
import hashlib
import hmac
import math
import shutil
import sqlite3
import tracemalloc
from datetime import datetime, timezone
from typing import Any

import pytest

import mvcc_log
from mvcc_log import Change, changes

from support import KEY, back_up, bodies, checkpoint, children, connect, rows


def test_values_are_native_and_exact(db, path):
    values = [None, 0, 2**53 + 1, -(2**63), 2**63 - 1, 1.0, 0.1, 5e-324, 1e300, math.inf, -math.inf, "", '"\\\n\u2028 é 🎁', b"", b"\0\xff"]
    values += ["9007199254740993", '{"real":"inf"}', "long " * 100_000]
    for value in values:
        db.execute("INSERT INTO notes(body) VALUES(?)", [value])
    assert [(type(body), body) for body in bodies(changes(path))[2:]] == [(type(value), value) for value in values]


def test_a_column_may_have_the_name_of_a_tag(db, path):
    db.execute("CREATE TABLE odd(base64)")
    db.execute("INSERT INTO odd VALUES('AA==')")
    assert rows(changes(path, tables="odd")) == [{"base64": "AA=="}]


def test_text_that_is_not_utf8_keeps_its_bytes(path):
    # Turso mends such text as it writes, but takes over SQLite's files as they are.
    first = sqlite3.connect(path)
    first.executescript("PRAGMA journal_mode = wal; CREATE TABLE notes(body); INSERT INTO notes VALUES(CAST(x'ff41' AS TEXT)), (x'ff41')")
    first.close()
    connect(path).close()
    assert [(type(body), body) for body in bodies(changes(path, snapshot=True))] == [(mvcc_log.RawText, b"\xffA"), (bytes, b"\xffA")]


def test_a_transaction_has_its_schema_rows_and_header(db, path):
    db.execute("CREATE TABLE tags(name TEXT PRIMARY KEY, uses)")
    db.execute("INSERT INTO tags VALUES('old', 1)")
    db.executescript("BEGIN; UPDATE tags SET name = 'new'; DELETE FROM notes WHERE id = 1; COMMIT")
    db.execute("PRAGMA user_version = 7")
    first, *_, both, last = changes(path, before_images=True)
    assert [(change.action, change.type, change.name) for change in first.schema_changes] == [("create", "table", "notes")]
    assert (first.snapshot, first.gap, first.time, first.meta) == (False, None, None, {})
    assert sorted(both.changes, key=lambda change: change.op) == [
        Change("delete", "notes", 1, {"id": 1}, None, None, {"id": 1, "body": "a"}),
        Change("update", "tags", 1, {"name": "new"}, {"name": "old"}, {"name": "new", "uses": 1}, {"name": "old", "uses": 1}),
    ]
    assert (both.header, last.header) == (None, mvcc_log.Header(7, 0))
    assert first.commit_ts < last.commit_ts


def test_a_stream_starts_and_ends_where_it_is_told(db, path):
    table, a, _ = changes(path)
    assert bodies(changes(path, start=table.position, until=a.position)) == ["a"]
    assert list(changes(path, start="now")) == []
    checkpoint(db)
    (snapshot,) = changes(path, snapshot=True)
    assert snapshot.snapshot
    assert [change.op for change in snapshot.changes] == ["read", "read"]


def test_tables_and_columns_are_chosen_and_hidden(db, path, tmp_path):
    db.execute("CREATE TABLE users(email, ssn)")
    db.execute("INSERT INTO users VALUES('a@example.com', '123')")
    assert bodies(changes(path, exclude=["u*"])) == ["a", "b"]
    hidden = changes(path, tables=["users"], exclude_columns=["*.ssn"], hash_columns=["users.email"], hash_key="a secret of 20 bytes")
    digest = hmac.new(b"a secret of 20 bytes", b"a@example.com", hashlib.sha256).hexdigest()
    assert rows(hidden) == [{"email": digest}]
    (tmp_path / "key").write_text("a secret of 20 bytes\n")
    assert rows(changes(path, hash_columns=["users.email"], hash_key_file=tmp_path / "key"))[-1] == {"email": digest, "ssn": "123"}


def test_hiding_outlasts_a_restart_and_can_be_overruled(db, path, tmp_path):
    db.execute("CREATE TABLE users(name, ssn)")
    db.execute("INSERT INTO users VALUES('ann', '123-45-6789')")
    db.execute("CREATE TABLE people AS SELECT name, ssn AS tax FROM users")
    options: dict[str, Any] = {"tables": ["people"], "exclude_columns": ["users.ssn"], "as_stored": True}
    assert rows(changes(path, include_columns=["users.name"], tables=["users"])) == [{"name": "ann"}]
    assert rows(changes(path, show_columns=["people.tax"], **options)) == [{"name": "ann", "tax": "123-45-6789"}]
    options |= {"position_file": tmp_path / "position", "single_writer": True}
    assert rows(changes(path, **options)) == [{"name": "ann"}]
    db.execute("DROP TABLE users")
    assert rows(changes(path, **options)) == []
    checkpoint(db)
    db.execute("UPDATE people SET name = 'anna'")
    assert rows(changes(path, **options)) == [{"name": "anna"}]


def test_an_archive_bridges_a_checkpoint_and_gives_times(db, path, tmp_path):
    _, a, b = changes(path)
    before, archive = datetime.now(timezone.utc), tmp_path / "backups"
    back_up(path, archive)
    checkpoint(db)
    assert bodies(changes(path, start=a.position, until=b.position, archive=archive)) == ["b"]
    stream = iter(changes(archive, since=before))
    assert (time := next(stream).time)
    assert before <= time <= datetime.now(timezone.utc)


@pytest.mark.parametrize("cloud", ["s3", "gs", "az"])
def test_an_archive_in_any_cloud_is_asked_for_its_times(cloud, monkeypatch):
    def refuse(arguments, _):
        raise RuntimeError(" ".join(arguments))

    monkeypatch.setattr("mvcc_log._stream.Child", refuse)
    with pytest.raises(RuntimeError, match="--times"):
        list(changes(f"{cloud}://bucket/app"))


def test_keys_open_a_database_and_are_in_no_argument(path, tmp_path):
    db = connect(path, KEY)
    db.executescript("CREATE TABLE notes(body); INSERT INTO notes VALUES('a')")
    (tmp_path / "key").write_text(KEY)
    assert bodies(changes(path, key=bytes.fromhex(KEY))) == bodies(changes(path, key_file=tmp_path / "key", cipher="aegis256")) == ["a"]
    stream = iter(changes(path, follow=True, key=KEY, hash_columns=["notes.body"], hash_key="hush, of 16 bytes"))
    next(stream)
    (arguments,) = children(path).values()
    assert not [argument for argument in arguments if KEY in argument or "hush" in argument]
    for wrong in (None, "ff" * 32):
        with pytest.raises(mvcc_log.EncryptionKeyError, match=r"app\.db"):
            list(changes(path, key=wrong))


def test_a_gap_is_an_error_or_a_snapshot(db, path):
    _, a, _ = changes(path)
    checkpoint(db)
    db.execute("INSERT INTO notes(body) VALUES('c')")
    with pytest.raises(mvcc_log.GapError):
        list(changes(path, start=a.position))
    (snapshot,) = changes(path, start=a.position, on_gap="snapshot")
    db.execute("INSERT INTO notes(body) VALUES('d')")
    (after,) = changes(path, start=snapshot.position)
    assert (snapshot.snapshot, bool(snapshot.gap), after.gap) == (True, True, None)
    assert (bodies([snapshot]), bodies([after])) == (["a", "b", "c"], ["d"])


def test_damage_is_an_error_after_the_sound_transactions(db, path, tmp_path):
    for body in ("victim", "d", "e"):
        db.execute("INSERT INTO notes(body) VALUES(?)", [body])
    db.close()
    log = tmp_path / "app.db-log"
    log.write_bytes(log.read_bytes().replace(b"victim", b"VICTIM"))
    stream = iter(changes(path))
    assert bodies(next(stream) for _ in range(3)) == ["a", "b"]
    with pytest.raises(mvcc_log.CorruptError, match=r"app\.db-log"):
        next(stream)


def test_other_mistakes_are_named(db, path, tmp_path, caplog):
    with pytest.raises(mvcc_log.Error, match="--missing"):
        list(changes("--missing"))
    with pytest.raises(mvcc_log.UsageError, match="not a position"):
        list(changes(path, start="yesterday"))
    list(changes(path, tables=["nothing"]))
    assert [(record.levelname, "no table matches" in record.message) for record in caplog.records] == [("WARNING", True)]


def test_rows_without_column_names_are_refused(request, tmp_path):
    log = shutil.copy(request.path.parents[3] / "mvcc-log-testkit/fixtures/corpus/checkpoint/portable/app.db-log", tmp_path)
    with pytest.raises(mvcc_log.UsageError, match="give the database file"):
        list(changes(log))


def test_a_huge_transaction_is_not_held_whole(huge):
    def plain():
        return [sum(1 for _ in transaction.changes) for transaction in changes(huge, snapshot=True)]

    async def awaited():
        return [sum([1 async for _ in transaction.changes]) async for transaction in changes(huge, snapshot=True)]

    def unread():
        return [transaction.snapshot for transaction in changes(huge, snapshot=True)]

    tracemalloc.start()
    try:
        assert (plain(), asyncio.run(awaited()), unread()) == ([4000, 1], [4000, 1], [True, False])
        assert tracemalloc.get_traced_memory()[1] < 12_000_000
    finally:
        tracemalloc.stop()


def test_a_huge_transaction_never_passes_for_a_shorter_one(huge):
    snapshot, small = changes(huge, snapshot=True)
    assert bodies([small, small]) == ["last", "last"]
    with pytest.raises(mvcc_log.UsageError, match="too large"):
        list(snapshot.changes)

    stream = iter(changes(huge, snapshot=True))
    begun = iter(next(stream).changes)
    next(begun)
    next(stream)
    with pytest.raises(mvcc_log.UsageError, match="too large"):
        list(begun)

    with changes(huge, snapshot=True) as closed:
        stream = iter(closed)
        snapshot = next(stream)
    with pytest.raises(mvcc_log.UsageError, match="closed"):
        list(snapshot.changes)
