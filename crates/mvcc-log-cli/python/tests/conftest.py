import faulthandler

import pytest

from support import connect, run


@pytest.fixture(autouse=True)
def _end_a_hang():
    faulthandler.dump_traceback_later(300, exit=True, file=2)
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "app.db"


@pytest.fixture
def db(path):
    """The open database at `path`. Its log has three commits: the table, note "a" and note "b"."""
    connection = connect(path)
    connection.execute("CREATE TABLE notes(id INTEGER PRIMARY KEY, body)")
    connection.execute("INSERT INTO notes(body) VALUES('a')")
    connection.execute("INSERT INTO notes(body) VALUES('b')")
    yield connection
    connection.close()


@pytest.fixture(scope="session")
def huge(tmp_path_factory):
    """An archive whose snapshot is 4,000 rows and 48 MB of events, with one small commit after it."""
    path = tmp_path_factory.mktemp("huge") / "app.db"
    connection = connect(path)
    connection.execute("CREATE TABLE notes(id INTEGER PRIMARY KEY, body)")
    connection.execute("INSERT INTO notes SELECT value, hex(zeroblob(6000)) FROM generate_series(1, 4000)")
    connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
    connection.execute("INSERT INTO notes(body) VALUES('last')")
    connection.close()
    run("backup", path, path.with_name("archive"))
    return path.with_name("archive")
