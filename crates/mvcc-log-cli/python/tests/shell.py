"""An application on pyturso: runs each line of its input as a statement, and prints rows as JSON."""

import json
import sys

import turso

db = turso.connect(sys.argv[1], isolation_level=None)
db.execute("PRAGMA journal_mode = mvcc").fetchall()
for line in filter(str.strip, sys.stdin):
    for row in db.execute(line).fetchall():
        print(json.dumps(row), flush=True)
