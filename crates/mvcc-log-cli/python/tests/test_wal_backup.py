"""Backups of databases in WAL mode, beside both engines. MVCC_LOG_KILLS raises the number of kills."""

import contextlib
import fcntl
import json
import os
import random
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

import mvcc_log

from support import KEY, eventually, run

SHELL = [sys.executable, str(Path(__file__).with_name("shell.py"))]
TABLE = "CREATE TABLE IF NOT EXISTS t(id INTEGER PRIMARY KEY, v)"
INSERT = "INSERT INTO t(v) VALUES(hex(randomblob(300)))"
CHECKPOINT = "PRAGMA wal_checkpoint(TRUNCATE)"
both_engines = pytest.mark.parametrize("engine", ["sqlite", "turso"])


@pytest.fixture(autouse=True)
def _work_in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Process:
    """It is killed with all that it has started, unless it has ended by then."""

    def __init__(self, *words):
        self.errors = Path(f"errors-{random.random()}")
        with self.errors.open("w") as errors:
            pipe = subprocess.PIPE
            self.child = subprocess.Popen(words, text=True, bufsize=1, start_new_session=True, stdin=pipe, stdout=pipe, stderr=errors)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.child.poll() is None:
            os.killpg(self.child.pid, signal.SIGKILL)
        self.child.communicate()

    def send(self, *lines):
        assert self.child.stdin
        self.child.stdin.write("".join(f"{line}\n" for line in lines))

    def run(self, *lines):
        self.send(*lines, "SELECT 'done'")
        assert self.child.stdout
        assert '["done"]\n' in iter(self.child.stdout.readline, ""), self.errors.read_text()

    def awaits(self, words):
        eventually(lambda: words in self.errors.read_text())

    def finish(self, code=0):
        self.child.communicate()
        assert self.child.returncode == code, self.errors.read_text()
        return self.errors.read_text()


def ours(*words):
    return Process(mvcc_log.binary_path(), *words)


def under_backup(engine, *options, path="app.db"):
    return ours("backup", path, "archive", *options, "--", *SHELL, *engine.split(), path)


def alone(engine, *lines, path="app.db"):
    script = "".join(f"{line}\n" for line in lines)
    printed = subprocess.run([*SHELL, *engine.split(), path], input=script, capture_output=True, text=True, check=True).stdout
    return [json.loads(line) for line in printed.splitlines()]


def backed_up(engine, *lines):
    with under_backup(engine) as application:
        application.send(*lines)
        return application.finish()


def breaks():
    return json.loads(run("archive", "list", "archive", "--json"))["breaks"]


def count_in(source):
    with contextlib.suppress(mvcc_log.Error):
        return next(mvcc_log.query(source, "SELECT count(*) AS n FROM t"))["n"]


def assert_whole(engine, path="app.db"):
    """Each row has come by a commit of its own, and a restore has them all."""
    expected = alone(engine, "SELECT id, v FROM t", path=path)
    rows = [list((change.row or {}).values()) for transaction in mvcc_log.changes("archive") for change in transaction.changes]
    mvcc_log.restore("archive", "out.db", force=True)
    assert (breaks(), rows, alone(engine, "SELECT id, v FROM t", path="out.db")) == (0, expected, expected)
    return len(rows)


@both_engines
def test_kills_lose_no_commit_that_the_engine_kept(engine):
    chance = random.Random(1)
    backed_up(engine, TABLE)
    for _ in range(int(os.environ.get("MVCC_LOG_KILLS", "12"))):
        with under_backup(engine) as application:
            lines = chance.choices([INSERT, CHECKPOINT, "PRAGMA wal_checkpoint(RESTART)"], [8, 1, 1], k=300)
            application.send("PRAGMA synchronous = OFF", *(f"{line}\nSELECT 1" for line in lines))
            for _ in range(chance.randrange(1, 200)):
                application.child.stdout.readline()
    assert backed_up(engine, INSERT) == ""
    assert assert_whole(engine) > 12


def test_several_processes_write_checkpoint_and_close():
    backed_up("sqlite", TABLE)
    script = "\n".join(["PRAGMA wal_autocheckpoint = 7", *[INSERT] * 20, CHECKPOINT, *[INSERT] * 5])
    writers = 'for _ in 1 2 3; do for _ in 1 2 3 4; do echo "$0" | "$@" >/dev/null; done & done; wait'
    assert run("backup", "app.db", "archive", "--", "sh", "-c", writers, script, *SHELL, "sqlite", "app.db") == ""
    assert assert_whole("sqlite") == 300


@both_engines
def test_a_long_transaction_rolls_back_or_commits(engine):
    many = "INSERT INTO t(v) SELECT hex(randomblob(20000)) FROM t a, t b"
    lines = [TABLE, "PRAGMA cache_size = 200", *[INSERT] * 25, "BEGIN", many, "ROLLBACK", INSERT, many, INSERT]
    assert backed_up(engine, *lines) == ""
    assert assert_whole(engine) == 26 + 26 * 26 + 1


@both_engines
def test_what_is_written_with_no_backup_is_a_break_and_another_file_is_refused(engine):
    backed_up(engine, TABLE, INSERT)
    alone(engine, INSERT)
    assert "break" in backed_up(engine, INSERT)
    run("changes", "archive", code=5)
    assert (breaks(), count_in("archive")) == (1, 3)
    alone(engine, TABLE, INSERT, path="other.db")
    assert "another database" in run("backup", "other.db", "archive", code=5)


@pytest.mark.parametrize(("engine", "later"), [("sqlite", "INSERT INTO t VALUES(9, zeroblob(9000))"), ("turso", "CREATE TABLE u(v)")])
def test_an_old_copy_over_the_file_is_refused(engine, later):
    backed_up(engine, TABLE, INSERT, CHECKPOINT)
    old = Path("app.db").read_bytes()
    backed_up(engine, later, CHECKPOINT)
    Path("app.db").write_bytes(old)
    assert "is behind the archive" in run("backup", "app.db", "archive", code=5)


def killed_after(engine, *lines):
    with Process(*SHELL, engine, "app.db") as application:
        application.run(*lines)


def commit_only_to_the_wal(engine):
    """The file is made older, since a clock's tick may be too coarse to tell its write from the WAL's."""
    alone(engine, TABLE, INSERT, CHECKPOINT)
    os.utime("app.db", (0, Path("app.db").stat().st_mtime - 60))
    killed_after(engine, INSERT, INSERT)


@both_engines
def test_a_database_whose_wal_was_removed_is_behind_the_archive(engine):
    commit_only_to_the_wal(engine)
    run("backup", "app.db", "archive")
    Path("app.db-wal").unlink()
    assert "is behind the archive" in run("backup", "app.db", "archive", code=5)
    assert count_in("archive") == 3


@both_engines
def test_a_follower_forks_when_an_application_goes_on_without_the_wal(engine):
    commit_only_to_the_wal(engine)
    with ours("backup", "app.db", "archive", "--follow") as backup:
        eventually(lambda: count_in("archive") == 3)
        for suffix in ["-wal", "-shm"]:
            Path(f"app.db{suffix}").unlink(missing_ok=True)
        killed_after(engine, INSERT)
        backup.awaits("fork")
        eventually(lambda: count_in("archive") == 2)


def test_a_writer_outside_the_command_is_never_missed_in_silence():
    with under_backup("sqlite") as application:
        application.run(TABLE, INSERT)
        for _ in range(5):
            alone("sqlite", "PRAGMA synchronous = OFF", *[INSERT, CHECKPOINT] * 5)
        application.run(INSERT)
        said = application.finish()
    assert count_in("archive") == 27
    assert "break" in said if breaks() else assert_whole("sqlite")


def test_a_follower_keeps_up_with_sqlite_and_lets_its_wal_begin_anew():
    alone("sqlite", TABLE)
    with Process(*SHELL, "sqlite", "app.db") as application:
        application.run("PRAGMA user_version = 1")
        with ours("backup", "app.db", "archive", "--follow") as backup:
            eventually(lambda: count_in("archive") == 0)
            application.run(*[INSERT] * 3001, CHECKPOINT, INSERT)
            assert Path("app.db-wal").stat().st_size < 100_000
            application.finish()
            # Each of these would remove the WAL as it closes.
            for _ in range(5):
                alone("sqlite", INSERT)
            backup.child.terminate()
            backup.finish()
    assert count_in("archive") == 3007
    assert breaks() or assert_whole("sqlite")


@both_engines
def test_a_follower_lets_go_of_a_database_that_nobody_else_has_open(engine):
    def has_no_lock():
        with open("app.db", "r+b") as file, contextlib.suppress(BlockingIOError):
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True

    alone(engine, TABLE)
    with Process(*SHELL, "sqlite", "app.db") as reader:
        reader.run("SELECT * FROM t")
        with ours("backup", "app.db", "archive", "--follow"):
            eventually(lambda: count_in("archive") == 0)
            reader.finish()
            eventually(has_no_lock)
            alone(engine, INSERT)
            eventually(lambda: count_in("archive") == 1)


def test_a_switch_of_mode_goes_on_in_the_same_archive():
    for number, engine in enumerate(["turso", "", "turso"], 1):
        backed_up(engine, *(["PRAGMA journal_mode = wal"] if engine else []), TABLE, INSERT)
        run("replicate", "archive", "replica.db")
        assert count_in("archive") == sqlite3.connect("replica.db").execute("SELECT count(*) FROM t").fetchone()[0] == number
    run("verify", "archive")


def test_a_rollback_journal_is_refused_with_its_pragma():
    sqlite3.connect("app.db").execute(TABLE)
    assert "PRAGMA journal_mode = WAL" in run("backup", "app.db", "archive", code=1)


def test_a_restore_needs_no_schema():
    db = sqlite3.connect("app.db", isolation_level=None)
    db.create_collation("mine", lambda a, b: (a > b) - (a < b))
    db.executescript("""PRAGMA encoding = 'UTF-16'; PRAGMA journal_mode = wal; CREATE TABLE t(k COLLATE mine PRIMARY KEY) WITHOUT ROWID;
        CREATE VIRTUAL TABLE boxes USING rtree(id, x, y); INSERT INTO t VALUES('é'); INSERT INTO boxes VALUES(1, 2, 3)""")
    run("backup", "app.db", "archive")
    db.execute("INSERT INTO t VALUES('later')")
    run("backup", "app.db", "archive")
    db.close()
    run("restore", "archive", "out.db")
    assert (breaks(), Path("out.db").read_bytes()) == (0, Path("app.db").read_bytes())
    run("verify", "archive")
    assert "UTF-16" in run("changes", "archive", code=1)


def test_tables_with_no_rowids_are_named_and_never_skipped_in_silence():
    others = ["CREATE VIRTUAL TABLE words USING fts5(body)", "CREATE TABLE words_seen(v)", "CREATE TABLE bare(k PRIMARY KEY) WITHOUT ROWID"]
    backed_up("sqlite", TABLE, *others, "INSERT INTO bare VALUES(1)", "INSERT INTO words VALUES('x')", INSERT)
    for options in ([], ["--snapshot"], ["--from", "now"]):
        assert '"bare" is WITHOUT ROWID' in run("changes", "archive", *options, code=1)
    assert '"words" is a virtual table' in run("replicate", "archive", "replica.db", "--exclude", "bare")
    names = sqlite3.connect("replica.db").execute("SELECT name FROM sqlite_schema WHERE substr(name, 1, 1) != '_' AND type = 'table'")
    assert sorted(names) == [("t",), ("words_seen",)]
    run("verify", "archive")
    assert (count_in("archive"), len(mvcc_log.history("archive", "t", 1))) == (1, 1)


@both_engines
def test_renames_are_told_from_drops_and_a_vacuum_gives_only_new_rowids(engine):
    def in_one(*lines):
        return ["BEGIN", *lines, "COMMIT"]

    setup = ["CREATE TABLE a(k TEXT PRIMARY KEY)", "INSERT INTO a VALUES('x')"]
    rename, drop = in_one("ALTER TABLE a RENAME TO b", "INSERT INTO b VALUES('y')"), in_one("DROP TABLE b", "CREATE TABLE c(v)")
    vacuum = ["INSERT INTO c VALUES(1), (2)", "DELETE FROM c WHERE v = 1", *(["VACUUM"] if engine == "sqlite" else [])]
    backed_up(engine, *setup, *rename, *drop, *vacuum)
    seen = [
        ([(it.action, it.name) for it in each.schema_changes], [(it.op, it.rowid) for it in each.changes])
        for each in mvcc_log.changes("archive")
    ]
    assert seen[2:4] == [([("alter", "b")], [("insert", 2)]), ([("drop", "b"), ("create", "c")], [])]
    assert seen[6:] == ([([], [("insert", 1), ("delete", 2)])] if engine == "sqlite" else [])


@both_engines
def test_a_sealed_pair_fails_over_with_no_commit_lost(engine, monkeypatch):
    monkeypatch.setenv("MVCC_LOG_ARCHIVE_KEY", KEY)
    options = ["--standby", "--durable", "--interval", "1h"]
    with under_backup(engine, *options) as primary:
        primary.run(TABLE, INSERT)
        standby = under_backup(engine, *options, path="spare/app.db")
        eventually(lambda: count_in("spare/app.db") == 1)
        primary.run(*[INSERT] * 20, CHECKPOINT, INSERT)
    with standby:
        standby.run(INSERT)
        with under_backup(engine, *options) as former:
            former.awaits("standing by")
            standby.finish()
            former.run(INSERT)
            assert "warning" not in former.finish()
    assert assert_whole(engine) == 24


@both_engines
def test_the_past_is_asked_undone_and_gone_back_to(engine):
    people = "CREATE TABLE people(name TEXT PRIMARY KEY, secret)"
    backed_up(
        engine, people, "INSERT INTO people VALUES('ann', 'hunter2')", "ALTER TABLE people RENAME secret TO note", "DELETE FROM people"
    )
    born, gone = mvcc_log.history("archive", "people", "ann")
    assert list(mvcc_log.query("archive", "SELECT note FROM people", before=gone.position)) == [{"note": "hunter2"}]
    assert "hunter2" not in run("changes", "archive", "--before-images", "--exclude-column", "people.secret")
    backed_up(engine, *mvcc_log.undo("archive", gone.position))
    run("convert", "archive", "out.db-log")
    assert run("changes", "out.db-log").count("hunter2") == 2
    assert "kept" not in run("restore", "archive", "app.db", "--until", born.position, "--force")
    assert "timeline 2" in backed_up(engine, "INSERT INTO people VALUES('bob', 1)")
    run("archive", "prune", "archive")
    assert len(list(mvcc_log.query("archive", "SELECT secret FROM people"))) == 2


def test_a_live_database_gives_whole_snapshots_under_a_writer():
    alone("sqlite", TABLE, "INSERT INTO t VALUES(1, 0), (2, 0)", "CREATE TABLE pad AS SELECT randomblob(20000000)")
    assert "backup" in run("changes", "app.db", "--follow", code=1)
    move = (
        "BEGIN\nUPDATE t SET v = v + 1 WHERE id = 1\nINSERT INTO pad VALUES(randomblob(9000))\nUPDATE t SET v = v - 1 WHERE id = 2\nCOMMIT"
    )
    with Process("sh", "-c", 'yes "$0" | "$@"', move, *SHELL, "sqlite", "app.db"):
        counts = "SELECT sum(v) AS zero, max(v) + 1 = (SELECT count(*) FROM pad) AS one, max(v) AS moves FROM t"
        eventually(lambda: next(mvcc_log.query("app.db", counts))["moves"])
        for row in (next(mvcc_log.query("app.db", counts)) for _ in range(5)):
            assert (row["zero"], row["one"]) == (0, 1)
    for _ in range(2):
        run("replicate", "app.db", "replica.db", "--table", "t")
        run("diff", "app.db", "replica.db")
        alone("sqlite", INSERT)


def test_serve_finds_new_databases_of_both_engines():
    Path("serve.toml").write_text("[[database]]\npath = 'db/*.db'\nbackup = 'b/{name}'\n[[database.target]]\nurl = 'r/{name}.db'")
    Path("db").mkdir()
    script = "\n".join([TABLE, *[INSERT, CHECKPOINT] * 10])
    run("serve", "serve.toml", "--", "sh", "-c", 'for it in sqlite turso; do echo "$0" | "$@" $it db/$it.db; done', script, *SHELL)
    for name in ["sqlite", "turso"]:
        assert [change.op for transaction in mvcc_log.changes(f"b/{name}") for change in transaction.changes] == ["insert"] * 10
        run("diff", f"b/{name}", f"r/{name}.db")


def test_a_backup_by_itself_serves_health_and_metrics():
    def ask(process, page):
        process.awaits("listening on")
        address = process.errors.read_text().split("listening on ")[1].split()[0]
        return build_opener(ProxyHandler({})).open(f"{address}/{page}").read().decode()

    options = ["--standby", "--listen", "127.0.0.1:0"]
    with under_backup("sqlite", *options) as primary:
        primary.run(TABLE, INSERT)
        eventually(lambda: 'mvcc_log_up{database="app",target="backup"} 1' in ask(primary, "metrics"))
        with under_backup("sqlite", *options, path="spare/app.db") as standby:
            eventually(lambda: ask(standby, "health").startswith("standing by"))
            assert ask(primary, "health") == "ok\n"
