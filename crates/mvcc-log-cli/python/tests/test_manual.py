"""Runs the manual's guides from start to end, each in an empty folder and one shell.

A page's fenced blocks are its steps. `sh` is run. Any other language is saved under the name in its first line,
a comment. `text` is what the step before has to print on standard output, where … stands for anything.
Indented blocks are not run.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import connect, eventually

ROOT = Path(__file__).parents[4]
PAGES = ["backup", "wal-mode", "failover", "fleet", "reporting", "search-index", "old-rows", "past"]
GUIDES = ["README.md", *(f"docs/{name}.md" for name in PAGES)]
# The wheel is installed already, and its binary stands in for the one that cargo would build.
INSTALLING = re.compile(r"^(cargo|pip) install .*\n", re.MULTILINE)
RUNNING = "cargo run -p mvcc-log-cli --"
SEPARATOR = "-- end of step --\n"


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```$", (ROOT / page).read_text("utf-8"), re.MULTILINE | re.DOTALL)


def run_guide(page, folder):
    script, expectations = "", [""]
    # The guides share the first one's application.
    for language, body in [blocks("docs/backup.md")[0], *blocks(page)]:
        if language == "text":
            expectations[-1] = body
        elif language == "sh":
            script += f"echo '{SEPARATOR.strip()}'\n{INSTALLING.sub('', body).replace(RUNNING, 'mvcc-log')}"
            expectations.append("")
        else:
            (folder / body.split()[1]).write_text(body, "utf-8")
    assert any(expectations), "a guide shows what it prints"

    (folder / "crates").symlink_to(ROOT / "crates")
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    run = subprocess.run(["bash", "-euo", "pipefail", "-c", script], cwd=folder, env=environment, capture_output=True, encoding="utf-8")
    assert run.returncode == 0, run.stdout + run.stderr
    for expected, printed in zip(expectations, run.stdout.split(SEPARATOR), strict=True):
        parts = map(re.escape, re.split(r"(?m)^…\n|…", expected))
        assert not expected or re.fullmatch(".*".join(parts), printed, re.DOTALL), f"expected:\n{expected}\nprinted:\n{printed}"


@pytest.mark.parametrize("page", GUIDES)
def test_a_guide_runs_as_it_is_written(page, tmp_path):
    run_guide(page, tmp_path)


def test_the_search_index_forgets_the_rows_that_a_rebuild_leaves_out(tmp_path):
    def run_script(*words):
        return subprocess.check_output([sys.executable, *words], cwd=tmp_path, text=True)

    run_guide("docs/search-index.md", tmp_path)
    fill = ["CREATE TABLE new(id INTEGER PRIMARY KEY, body TEXT)", "INSERT INTO new VALUES(5, 'more milk')"]
    run_script("app.py", *fill, "DROP TABLE notes", "ALTER TABLE new RENAME TO notes")
    run_script("indexer.py")
    assert run_script("search.py", "milk") == "5 more milk\n"


def test_the_search_index_follows_and_outlasts_a_missed_checkpoint(tmp_path):
    def has(word):
        return bool(subprocess.check_output([sys.executable, "search.py", word], cwd=tmp_path))

    run_guide("docs/search-index.md", tmp_path)
    db = connect(tmp_path / "app.db")
    assert has("oat")
    db.execute("DELETE FROM notes")
    db.execute("INSERT INTO notes(body) VALUES('missed')")
    db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
    with subprocess.Popen([sys.executable, "indexer.py", "--follow"], cwd=tmp_path) as indexer:
        try:
            eventually(lambda: has("missed"))
            db.execute("INSERT INTO notes(body) VALUES('live')")
            eventually(lambda: has("live"))
            assert not has("oat")
        finally:
            indexer.terminate()
