"""An application: [sqlite|turso] DATABASE. It runs each line of its input as a statement, and prints rows as JSON.

With no engine named, it is pyturso in MVCC mode.
"""

import json
import sqlite3
import sys

import turso

*engine, path = sys.argv[1:]
db = (sqlite3 if engine == ["sqlite"] else turso).connect(path, isolation_level=None)
if engine != ["turso"]:
    db.execute(f"PRAGMA journal_mode = {'wal' if engine else 'mvcc'}").fetchall()
for line in filter(str.strip, sys.stdin):
    for row in db.execute(line).fetchall():
        print(json.dumps(row), flush=True)
db.close()
