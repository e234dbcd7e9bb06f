"""Schemas that only SQLite has, or reads otherwise than Turso. Its own SELECT is the judge."""

import contextlib
import sqlite3
import uuid
import warnings

import pytest

import mvcc_log

from support import run

DEFAULTS = ["0.00", "1e3", "-1.50", "-'3'", "'1.0'", "' 12 '", "'it''s'", "007", "-9223372036854775808", "(-(-2))", "1e999", "x'31'"]
CASTS = ["'4x' AS INT", "4.7 AS INT", "'4.0' AS NUMERIC", "4 AS REAL", "4 AS TEXT", "'a' AS BLOB", "x'35' AS INT"]


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Runs SQL, and backs it up."""
    monkeypatch.chdir(tmp_path)
    db = sqlite3.connect("app.db", isolation_level=None)
    db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE first(v)")

    def write(script):
        db.executescript(script)
        run("backup", "app.db", "archive")

    write("")
    yield write
    db.close()


def typed(rows):
    return [[(type(value), value) for value in row] for row in rows]


def assert_all_agree(table="t"):
    select = f"SELECT * FROM {table} ORDER BY rowid"
    expected = typed(sqlite3.connect("app.db").execute(select))
    assert expected
    run("convert", "archive", "out.db-log", "--force")
    # Each converted log has positions of its own, so it needs a new replica.
    for source, replica in [("archive", "replica.db"), ("out.db-log", f"{uuid.uuid4()}.db")]:
        run("replicate", source, replica)
        assert typed(sqlite3.connect(replica).execute(select)) == expected
    for source in ["archive", "app.db"]:
        assert typed(row.values() for row in mvcc_log.query(source, select)) == expected


@pytest.mark.parametrize("declared", ["INTEGER(11)", '"INTEGER"', "'integer'", "[INTEGER]", "`INTEGER`", '"INTEGER"(5)'])
@pytest.mark.parametrize("shape", ["id {} PRIMARY KEY, a", "id {}, a, PRIMARY KEY(id)"])
def test_a_key_is_the_rowid_by_sqlites_rule(write, declared, shape):
    write(f"CREATE TABLE t({shape.format(declared)}); INSERT INTO t VALUES(50, 1), (60, 2); UPDATE t SET a = 5")
    assert_all_agree()
    assert len(mvcc_log.history("archive", "t", 50)) == 2


@pytest.mark.parametrize("declared", ["TEXT", "INT", "DECIMAL(9, 2)", "REAL"])
def test_older_rows_read_a_default_as_in_sqlite(write, declared):
    defaults = [*DEFAULTS, *(f"(CAST({cast}))" for cast in CASTS)]
    added = "".join(f"ALTER TABLE t ADD c{at} {declared} DEFAULT {default};" for at, default in enumerate(defaults))
    write(f"CREATE TABLE t(a); INSERT INTO t VALUES(1); {added}")
    assert_all_agree()


def test_a_column_is_dropped_that_some_rows_are_older_than(write):
    write("CREATE TABLE t(a); INSERT INTO t VALUES(1); ALTER TABLE t ADD b DEFAULT 7; ALTER TABLE t ADD c DEFAULT 8")
    for column in "bc":
        assert_all_agree()
        write(f"ALTER TABLE t DROP {column}")
    assert_all_agree()


def test_a_stored_generated_column_keeps_the_sources_values(write):
    write("CREATE TABLE t(a, twice AS (a * 2) STORED, thrice AS (twice + a)); INSERT INTO t VALUES(1)")
    for change in ["UPDATE t SET a = 5", "ALTER TABLE t ADD b; INSERT INTO t VALUES(2, 3)", ""]:
        run("replicate", "archive", "replica.db")
        replica, source = (sqlite3.connect(path).execute("SELECT * FROM t").fetchall() for path in ["replica.db", "app.db"])
        assert replica == source
        write(change)


def test_a_full_text_index_leaves_its_content_table_and_follows_an_undo(write):
    write("""CREATE TABLE docs_content(id INTEGER PRIMARY KEY, body); INSERT INTO docs_content VALUES(1, 'first');
        CREATE VIRTUAL TABLE docs USING fts5(body, content = 'docs_content', content_rowid = 'id');
        CREATE TRIGGER added AFTER INSERT ON docs_content BEGIN INSERT INTO docs(rowid, body) VALUES(new.id, new.body); END;
        CREATE TRIGGER gone AFTER DELETE ON docs_content BEGIN INSERT INTO docs(docs, rowid, body) VALUES('delete', old.id, old.body); END;
        INSERT INTO docs_content VALUES(2, 'mistake')""")
    assert_all_agree("docs_content")
    (version,) = mvcc_log.history("archive", "docs_content", 2)
    write("".join(mvcc_log.undo("archive", version.position)))
    assert sqlite3.connect("app.db").execute("SELECT rowid FROM docs('mistake')").fetchall() == []


@pytest.mark.parametrize(("overwrite", "body"), [(False, "later"), (True, "tea")])
def test_an_undo_keeps_a_full_text_index_and_sets_nothing_else_off(write, overwrite, body):
    write("""CREATE TABLE docs(id INTEGER PRIMARY KEY, body); CREATE TABLE audit(what);
        CREATE TABLE notes(doc REFERENCES docs ON DELETE CASCADE);
        CREATE VIRTUAL TABLE words USING fts5(body, content = docs, content_rowid = id);
        CREATE TRIGGER added AFTER INSERT ON docs BEGIN
            INSERT INTO words(rowid, body) VALUES(new.id, new.body); INSERT INTO audit VALUES('+'); END;
        CREATE TRIGGER gone AFTER DELETE ON docs BEGIN
            INSERT INTO words(words, rowid, body) VALUES('delete', old.id, old.body); INSERT INTO audit VALUES('-'); END;
        INSERT INTO docs VALUES(1, 'tea'), (2, 'milk'); DELETE FROM docs;
        INSERT INTO docs VALUES(1, 'later'); INSERT INTO notes VALUES(1)""")
    *_, deletion = mvcc_log.history("archive", "docs", 2)
    with contextlib.closing(sqlite3.connect("app.db", isolation_level=None)) as database, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        database.executescript("PRAGMA foreign_keys = ON;" + "".join(mvcc_log.undo("archive", deletion.position, overwrite=overwrite)))
        database.execute("INSERT INTO words(words, rank) VALUES('integrity-check', 1)")
        database.execute("INSERT INTO docs VALUES(3, 'new')")
        kept = "SELECT (SELECT group_concat(body) FROM docs), (SELECT group_concat(what, '') FROM audit), count(*) FROM notes"
        assert database.execute(kept).fetchall() == [(f"{body},milk,new", "++++", 1)]


@pytest.mark.parametrize("hidden", [["--exclude-column", "users.ssn"], ["--exclude", "users"]])
def test_a_new_replica_lacks_what_was_hidden_under_a_recent_name(write, hidden):
    write("""CREATE TABLE users(name, ssn); INSERT INTO users VALUES('al', 'secret'); INSERT INTO first VALUES('plain');
        ALTER TABLE users RENAME ssn TO former; ALTER TABLE users ADD ssn; ALTER TABLE users RENAME TO people""")
    run("replicate", "archive", "replica.db", *hidden)
    dump = "".join(sqlite3.connect("replica.db").iterdump())
    assert "plain" in dump
    assert "secret" not in dump
    run("diff", "archive", "replica.db")
