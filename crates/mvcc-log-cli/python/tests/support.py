"""A database of the real engine, and a look at the machine's processes."""

import contextlib
import subprocess
import time
from pathlib import Path

import turso

import mvcc_log

KEY = "0123456789abcdef" * 4


def connect(path, key=None):
    def anew():
        encryption = turso.EncryptionOpts(cipher="aegis256", hexkey=key) if key else None
        return turso.connect(str(path), isolation_level=None, encryption=encryption, experimental_features="encryption" if key else None)

    first = anew()
    first.execute("PRAGMA journal_mode = mvcc").fetchall()
    first.close()
    return anew()


def checkpoint(db):
    db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()


def run(*words, code=0):
    """Runs the command, which has to end with this exit code. Returns all that it has printed."""
    ended = subprocess.run([mvcc_log.binary_path(), *words], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert ended.returncode == code, ended.stdout
    return ended.stdout


def back_up(path, archive):
    subprocess.run([mvcc_log.binary_path(), "backup", path, archive], check=True)


def rows(transactions):
    return [change.row for transaction in transactions for change in transaction.changes]


def bodies(transactions):
    return [row["body"] for row in rows(transactions)]


def children(path):
    """The arguments of each running mvcc-log that reads `path`, by process id."""
    found = {}
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            arguments = file.read_text(errors="replace").split("\0")
            if arguments[0] == str(mvcc_log.binary_path()) and str(path) in arguments:
                found[int(file.parent.name)] = arguments
    return found


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
