"""An application in WAL mode with a seeded workload: ENGINE DATABASE SEED STEPS OUT.

Each step is one transaction, which also writes its number to the table `step`. OUT gets what SELECT gave after each.
"""

import contextlib
import pickle
import random
import sqlite3
import sys

import turso

KEY = "0123456789abcdef" * 4
ERRORS = (sqlite3.Error, turso.Error)
KEYS = ["id INTEGER PRIMARY KEY", "k TEXT PRIMARY KEY", "k", "k TEXT UNIQUE", "id INTEGER PRIMARY KEY AUTOINCREMENT"]


def is_encrypted(engine, seed):
    return engine == "turso" and seed % 4 == 3


def connect(engine, path, seed):
    if engine == "sqlite":
        return sqlite3.connect(path, isolation_level=None)
    encryption = turso.EncryptionOpts(cipher="aegis256", hexkey=KEY) if is_encrypted(engine, seed) else None
    return turso.connect(str(path), isolation_level=None, encryption=encryption, experimental_features="encryption,vacuum")


def tables(db):
    names = db.execute("SELECT name FROM sqlite_schema WHERE type = 'table'").fetchall()
    return sorted(name for (name,) in names if not name.startswith(("sqlite_", "_", "words")))


def columns(db, table):
    return [column[1] for column in db.execute(f"PRAGMA table_info({table})").fetchall()]


def contents(db):
    def rows(table):
        names = columns(db, table)
        return {row[0]: dict(zip(names, row[1:], strict=True)) for row in db.execute(f"SELECT rowid, * FROM {table}").fetchall()}

    return {table: rows(table) for table in tables(db)}


class Workload:
    def __init__(self, engine, path, seed):
        self.engine, self.path, self.seed, self.random, self.names = engine, path, seed, random.Random(seed), 0
        self.db = connect(engine, path, seed)
        if not is_encrypted(engine, seed):
            self.run(f"PRAGMA page_size = {self.random.choice([512, 1024, 4096, 4096, 65536 if engine == 'sqlite' else 8192])}")
        if engine == "sqlite":
            self.run(f"PRAGMA auto_vacuum = {self.random.choice([0, 0, 1, 2])}")
            self.run("PRAGMA journal_mode = WAL")
        self.set_up()
        self.run("CREATE TABLE step(number)")
        self.run("INSERT INTO step VALUES(-1)")
        if engine == "sqlite" and seed % 3 == 0:
            self.run("CREATE VIRTUAL TABLE words USING fts5(body)")

    def set_up(self):
        self.run("PRAGMA synchronous = OFF")
        if self.engine == "sqlite":
            for name, values in [("wal_autocheckpoint", [3, 50, 1000]), ("journal_size_limit", [-1, 0, 9000]), ("cache_size", [5, 2000])]:
                self.run(f"PRAGMA {name} = {self.random.choice(values)}")

    def run(self, sql, *values):
        with contextlib.suppress(*ERRORS):
            self.db.execute(sql, values).fetchall()

    def name(self, letter):
        self.names += 1
        return f"{letter}{self.names}"

    def value(self):
        length = self.random.choice([0, 3, 40, 40, 300, 1500, 9000])
        return self.random.choice([None, self.random.randrange(-9, 2**40), 0.5, "é" * length, self.random.randbytes(length)])

    def create(self, table):
        self.run(f"CREATE TABLE {table}({self.random.choice(KEYS)}, {self.name('c')}, {self.name('c')})")

    def change_schema(self, table):
        own, kind = columns(self.db, table)[1:], self.random.randrange(8)
        if kind == 0:
            self.run(f"DROP TABLE {table}")
            self.create(self.random.choice([table, self.name("t")]))
        elif kind == 1:
            self.run(f"ALTER TABLE {table} RENAME TO {self.name('t')}")
        elif kind == 2:
            self.run(f"ALTER TABLE {table} ADD COLUMN {self.name('c')} DEFAULT 7")
        elif kind == 3 and len(own) > 1:
            self.run(f"ALTER TABLE {table} DROP COLUMN {self.random.choice(own)}")
        elif kind == 4:
            self.run(f"ALTER TABLE {table} RENAME COLUMN {self.random.choice(own)} TO {self.name('c')}")
        elif kind == 5:
            self.run(f"CREATE INDEX {self.name('i')} ON {table}({self.random.choice(own)})")
        elif kind == 6:
            self.run(f"DROP TABLE {table}")
        else:
            self.create(self.name("t"))

    def change_rows(self, table):
        (key, *own), kind = columns(self.db, table), self.random.randrange(10)
        column, chosen = self.random.choice(own), f"rowid % {self.random.choice([2, 3, 11, 37])} = 1"
        if kind < 5:
            for _ in range(self.random.choice([1, 1, 8, 70])):
                given = self.random.randrange(900) if key == "id" else f"key {self.random.randrange(900)}"
                self.run(f"INSERT OR REPLACE INTO {table}({key}, {column}) VALUES(?, ?)", given, self.value())
            self.run("INSERT INTO words VALUES(?)", " ".join(map(str, self.random.sample(range(9999), 400))))
        elif kind == 5:
            self.run(f"UPDATE {table} SET {column} = ? WHERE {chosen}", self.value())
        elif kind == 6:
            self.run(f"DELETE FROM {table}" + self.random.choice(["", f" WHERE {chosen}", f" WHERE {chosen}", " WHERE rowid < 400"]))
        else:
            self.overwrite(table, column)

    def overwrite(self, table, column):
        """Changes the last byte of a long value, which is in an overflow page."""
        long = self.db.execute(f"SELECT rowid, {column} FROM {table} WHERE typeof({column}) = 'blob' AND length({column}) > 999").fetchall()
        for rowid, old in self.random.sample(long, min(2, len(long))):
            last = bytes([old[-1] ^ 1])
            if hasattr(self.db, "blobopen") and self.random.random() < 0.5:
                with contextlib.suppress(*ERRORS), self.db.blobopen(table, column, rowid) as blob:
                    blob[len(old) - 1 : len(old)] = last
            else:
                self.run(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", old[:-1] + last, rowid)

    def change(self):
        own = [table for table in tables(self.db) if table != "step"]
        if not own:
            self.create(self.name("t"))
        else:
            (self.change_schema if self.random.random() < 0.2 else self.change_rows)(self.random.choice(own))

    def between_steps(self):
        kind = self.random.randrange(24)
        if kind < 4:
            self.run(f"PRAGMA wal_checkpoint({['PASSIVE', 'FULL', 'RESTART', 'TRUNCATE'][kind]})")
        elif kind == 4:
            self.db.close()
            self.db = connect(self.engine, self.path, self.seed)
            self.set_up()
        elif kind == 5:
            self.run("VACUUM")
        elif kind == 6:
            self.run("PRAGMA incremental_vacuum")
        elif kind == 7:
            self.run("BEGIN")
            self.run("INSERT INTO step SELECT zeroblob(300000)")
            self.run("ROLLBACK")
        elif kind == 8 and self.seed % 5 == 1:
            # This is long enough to end a generation.
            self.run("CREATE TABLE pad AS SELECT zeroblob(13000000) AS zeros")
            self.run("DROP TABLE pad")

    def step(self, number):
        self.between_steps()
        self.run("BEGIN")
        for _ in range(self.random.choice([1, 1, 1, 3])):
            self.change()
        self.run("UPDATE step SET number = ?", number)
        self.run("COMMIT")
        return contents(self.db)


def main(engine, path, seed, steps, out):
    workload = Workload(engine, path, int(seed))
    states = [workload.step(number) for number in range(int(steps))]
    workload.db.close()
    with open(out, "wb") as file:
        pickle.dump(states, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
