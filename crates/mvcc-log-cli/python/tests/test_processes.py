"""The child: it follows, it waits for its consumer, it ends with its loop, and it leaves the engine's lock alone."""

import asyncio
import os
import signal
import subprocess
import sys

import pytest

import mvcc_log
from mvcc_log import changes

from support import back_up, bodies, children, eventually


def test_a_follower_gives_later_commits_and_ends_with_a_break(db, path):
    stream, seen = changes(path, follow=True), []
    for transaction in stream:
        assert len(children(path)) == 1
        seen += bodies([transaction])
        if seen == ["a", "b"]:
            db.execute("INSERT INTO notes(body) VALUES('c')")
        elif len(seen) == 3:
            break
    assert (seen, children(path)) == (["a", "b", "c"], {})
    with pytest.raises(mvcc_log.UsageError, match="one loop"):
        iter(stream)


def test_an_exception_ends_the_child(db, path):
    def consume():
        for _ in changes(path, follow=True):
            raise LookupError(len(children(path)))

    with pytest.raises(LookupError, match="1") as caught:
        consume()
    assert caught.traceback
    assert children(path) == {}


def test_an_async_follower_lets_other_tasks_run_and_ends_with_a_break_or_a_cancellation(db, path):
    async def follow(seen, count):
        async for transaction in changes(path, follow=True):
            seen += [change.row async for change in transaction.changes]
            if len(seen) == count:
                break
        assert children(path) == {}

    async def main():
        seen: list[object] = []
        task = asyncio.create_task(follow(seen, 3))
        await asyncio.to_thread(eventually, lambda: len(seen) == 2)
        db.execute("INSERT INTO notes(body) VALUES('c')")
        await task
        assert seen[2] == {"id": 3, "body": "c"}

        task = asyncio.create_task(follow(seen, None))
        await asyncio.to_thread(eventually, lambda: len(seen) == 6)
        assert len(children(path)) == 1
        task.cancel()
        await asyncio.wait([task])
        assert children(path) == {}

    asyncio.run(main())


def test_closing_a_stream_ends_the_loop_that_waits_on_it(db, path):
    async def main():
        stream = changes(path, follow=True, poll_ms=5)
        transactions = aiter(stream)
        assert bodies([await anext(transactions) for _ in range(3)]) == ["a", "b"]
        asyncio.get_running_loop().call_soon(stream.close)
        assert await anext(transactions, None) is None
        assert children(path) == {}

    asyncio.run(main())


def test_an_idle_child_ends_when_its_parent_is_killed(db, path):
    script = f"import mvcc_log\nfor _ in mvcc_log.changes({str(path)!r}, follow=True): print(flush=True)"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        try:
            assert parent.stdout
            assert parent.stdout.read(3) == b"\n\n\n"
            assert len(children(path)) == 1
        finally:
            parent.kill()
    eventually(lambda: not children(path))


def test_a_follower_that_is_stopped_from_outside_does_not_look_finished(db, path):
    stream = iter(changes(path, follow=True))
    next(stream)
    (child,) = children(path)
    os.kill(child, signal.SIGTERM)
    with pytest.raises(mvcc_log.Error, match="stopped by a signal"):
        list(stream)


def test_a_slow_consumer_holds_the_child_back(huge):
    slow = iter(changes(huge, snapshot=True))
    snapshot, waiting = next(slow), children(huge)
    # A child that nothing held would end before one that starts later.
    assert len(list(changes(huge, snapshot=True))) == 2
    assert len(waiting) == 1
    assert children(huge) == waiting
    assert sum(1 for _ in snapshot.changes) == 4000


def test_the_engine_keeps_its_lock(db, path, tmp_path):
    def is_locked():
        rival = subprocess.run([sys.executable, "-c", f"import turso; turso.connect({str(path)!r})"], capture_output=True, text=True)
        return "locked by another process" in rival.stderr

    back_up(path, tmp_path / "backups")
    assert bodies(changes(path, snapshot=True, before_images=True)) == ["a", "b"]
    with pytest.raises(mvcc_log.Error, match="open"):
        mvcc_log.restore(tmp_path / "backups", path, force=True)
    assert is_locked()
    # This is what a client inside the process would do.
    for file in tmp_path.glob("app.db*"):
        file.read_bytes()
    assert not is_locked()
