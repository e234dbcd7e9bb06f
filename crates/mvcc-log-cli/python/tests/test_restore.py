"""`restore`, judged by the engine."""

import subprocess
from datetime import datetime, timezone

import pytest

import mvcc_log
from mvcc_log import restore

from support import KEY, back_up, connect


def bodies_in(path, key=None):
    db = connect(path, key)
    found = [body for (body,) in db.execute("SELECT body FROM notes").fetchall()]
    db.close()
    return found


def test_each_point_is_restored(db, path, tmp_path):
    archive, out = tmp_path / "backups", tmp_path / "out.db"
    assert restore(archive, out, if_archived=True) is None
    back_up(path, archive)
    between = datetime.now(timezone.utc)
    db.execute("INSERT INTO notes(body) VALUES('c')")
    back_up(path, archive)
    *_, a, b, c = mvcc_log.changes(archive)

    assert restore(archive, out, dry_run=True) == mvcc_log.Restored(c.position, c.commit_ts, c.time)
    assert not out.exists()
    assert restore(archive, out, if_missing=True)
    assert bodies_in(out) == ["a", "b", "c"]
    assert restore(archive, out, if_missing=True) is None
    with pytest.raises(mvcc_log.Error, match="--force"):
        restore(archive, out)
    with pytest.raises(mvcc_log.GapError, match="while no backup ran"):
        restore(archive, out, force=True, at=between)
    restore(archive, out, force=True, at=b.time)
    assert bodies_in(out) == ["a", "b"]
    assert restore(archive, out, force=True, before=b.position) == restore(archive, out, force=True, until=a.position)
    assert bodies_in(out) == ["a"]


def test_an_encrypted_archive_needs_its_key(path, tmp_path, monkeypatch):
    archive, out = tmp_path / "backups", tmp_path / "out.db"
    db = connect(path, KEY)
    db.executescript("CREATE TABLE notes(body); INSERT INTO notes VALUES('a')")
    with monkeypatch.context() as environment:
        environment.setenv("MVCC_LOG_KEY", KEY)
        back_up(path, archive)
    with pytest.raises(mvcc_log.EncryptionKeyError):
        restore(archive, out)
    restore(archive, out, key=KEY)
    assert bodies_in(out, KEY) == ["a"]


def test_a_sealed_archive_opens_with_its_key_file(db, path, tmp_path):
    archive, key = tmp_path / "sealed", tmp_path / "key.hex"
    key.write_text(KEY)
    subprocess.run([mvcc_log.binary_path(), "backup", path, archive, "--archive-key-file", key], check=True)
    with pytest.raises(mvcc_log.EncryptionKeyError):
        mvcc_log.restore(archive, tmp_path / "out.db")
    assert mvcc_log.restore(archive, tmp_path / "out.db", archive_key_file=key)
    assert list(mvcc_log.query(archive, "SELECT count(*) AS n FROM notes", archive_key_file=key)) == [{"n": 2}]
