"""The position file: delivery is at least once."""

import asyncio
import os
import signal

import pytest

import mvcc_log
from mvcc_log import changes

from support import bodies, checkpoint, children, eventually


@pytest.fixture
def file(tmp_path):
    return tmp_path / "app.position"


def test_a_run_goes_on_where_the_last_one_ended(db, path, file):
    assert bodies(changes(path, snapshot=True, position_file=file)) == ["a", "b"]
    assert list(changes(path, snapshot=True, position_file=file)) == []
    db.execute("INSERT INTO notes(body) VALUES('c')")
    assert bodies(changes(path, snapshot=True, position_file=file)) == ["c"]


def test_the_file_is_replaced_only_after_the_consumer_has_finished(db, path, file, tmp_path):
    stream = iter(changes(path, position_file=file))
    table = next(stream)
    assert not file.exists()
    a = next(stream)
    with file.open() as earlier:
        next(stream)
        assert (earlier.read(), file.read_text()) == (table.position + "\n", a.position + "\n")
    del stream
    assert bodies(changes(path, position_file=file)) == ["b"]
    assert list(tmp_path.glob("*position*")) == [file]


def test_the_file_moves_at_a_checkpoint(db, path, file):
    async def follow():
        stream = aiter(changes(path, follow=True, single_writer=True, position_file=file))
        last = [await anext(stream) for _ in range(3)][-1]
        waiting = asyncio.ensure_future(anext(stream))
        await asyncio.to_thread(eventually, lambda: file.read_text().strip() == last.position)
        # With `single_writer`, a follower that is starved of the processor crosses it too.
        checkpoint(db)
        await asyncio.to_thread(eventually, lambda: waiting.done() or file.read_text().strip() != last.position)
        assert not waiting.done()
        waiting.cancel()

    asyncio.run(follow())
    db.execute("INSERT INTO notes(body) VALUES('c')")
    assert bodies(changes(path, position_file=file)) == ["c"]


def test_a_start_at_now_is_kept_before_any_commit(db, path, file):
    assert list(changes(path, start="now", position_file=file)) == []
    db.execute("INSERT INTO notes(body) VALUES('c')")
    assert bodies(changes(path, start="now", position_file=file)) == ["c"]


def test_a_transaction_that_is_cut_off_is_not_passed_even_if_its_error_is_caught(huge, file):
    stream = iter(changes(huge, snapshot=True, position_file=file))
    snapshot = next(stream)
    (child,) = children(huge)
    os.kill(child, signal.SIGKILL)
    with pytest.raises(mvcc_log.Error, match="killed by signal 9"):
        list(snapshot.changes)
    with pytest.raises(mvcc_log.Error, match="killed by signal 9"):
        next(stream)
    assert not file.exists()


def test_a_file_from_an_editor_is_read_and_one_without_a_position_is_refused(db, path, file):
    _, a, _ = changes(path)
    file.write_bytes(f"\ufeff{a.position}\r\n".encode())
    assert bodies(changes(path, position_file=file)) == ["b"]
    for contents in (b"", b"now", b"\0" * 50, a.position.encode("utf-16")):
        file.write_bytes(contents)
        with pytest.raises(mvcc_log.UsageError, match=r"app\.position: this is not a position"):
            list(changes(path, position_file=file))
    with pytest.raises(mvcc_log.UsageError, match="folder does not exist"):
        list(changes(path, position_file=file.with_name("nowhere") / "position"))
