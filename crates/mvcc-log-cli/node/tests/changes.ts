/** What a stream gives, its options and its errors. */

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { createHmac } from "node:crypto";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";

import { changes, CorruptError, EncryptionKeyError, GapError, MvccLogError, RawText, UsageError, type ChangesOptions } from "mvcc-log";

import { all, bodies, children, huge, KEY, next, rowChanges, script, site } from "./support.js";

function overwrite(file: string, from: string, to: string) {
  writeFileSync(file, readFileSync(file, "latin1").replace(from, to), "latin1");
}

test("values are native and exact", async () => {
  const { db, path, add } = await site();
  const integers = [2n ** 53n, 2n ** 53n + 1n, -(2n ** 63n), 2n ** 63n - 1n];
  const reals = [0.1, 0.12345678901234568, 1234567890123456.5, 5e-324, 1e300, Infinity, -Infinity];
  const texts = ["", '"\\\n\u2028 é 🎁', "9007199254740993", '\\" 9007199254740993 \\', '{"real":"inf"}', '"1234567890123456789\\'.repeat(150_000)];
  const values = [null, ...integers, ...reals, ...texts, Buffer.alloc(0), Buffer.from([0, 255])];
  await db.exec("PRAGMA mvcc_checkpoint_threshold = -1");
  for (const value of values) await add(value);
  await db.exec("INSERT INTO notes VALUES(9007199254740991, 1.0); INSERT INTO notes VALUES(9007199254740993, 1)");
  assert.deepEqual(await bodies(changes(path)), ["a", "b", ...values, 1, 1]);
  assert.deepEqual(await bodies(changes(path, { safeIntegers: true })), ["a", "b", ...values, 1, 1n]);
  assert.deepEqual((await rowChanges(changes(path))).slice(-2).map((change) => change.rowid), [9007199254740991, 9007199254740993n]);
});

test("a column may have any name", async () => {
  const { db, path } = await site();
  await db.exec(`CREATE TABLE odd(base64, "__proto__"); INSERT INTO odd VALUES('AA==', x'01')`);
  const [{ row }] = await rowChanges(changes(path, { tables: ["odd"] }));
  assert.deepEqual(Object.entries(row ?? {}), [["base64", "AA=="], ["__proto__", Buffer.from([1])]]);
});

test("text that is not UTF-8 keeps its bytes", async () => {
  // Turso mends such text as it writes, so only a file from SQLite can have it.
  const { db, path, add, checkpoint } = await site();
  await add("victim");
  await checkpoint();
  await db.close();
  overwrite(path, "victim", "\xffictim");
  assert.deepEqual(await bodies(changes(path, { snapshot: true })), ["a", "b", new RawText(Buffer.from("\xffictim", "latin1"))]);
});

test("a transaction has its schema, rows and header", async () => {
  const { db, path } = await site();
  await db.exec("CREATE TABLE tags(name TEXT PRIMARY KEY); INSERT INTO tags VALUES('old')");
  await db.exec("BEGIN; UPDATE tags SET name = 'new'; DELETE FROM notes WHERE id = 1; COMMIT; PRAGMA user_version = 7");
  const transactions = await all(changes(path, { beforeImages: true }));
  const [first, both, last] = [transactions[0], ...transactions.slice(-2)];
  assert.deepEqual(first.schemaChanges.map(({ action, type, name }) => [action, type, name]), [["create", "table", "notes"]]);
  assert.deepEqual([first.snapshot, first.gap, first.time, first.meta], [false, null, null, {}]);
  assert.deepEqual([...both.changes].sort((one, other) => one.op.localeCompare(other.op)), [
    { op: "delete", table: "notes", rowid: 1, key: { id: 1 }, oldKey: null, row: null, oldRow: { id: 1, body: "a" } },
    { op: "update", table: "tags", rowid: 1, key: { name: "new" }, oldKey: { name: "old" }, row: { name: "new" }, oldRow: { name: "old" } },
  ]);
  assert.deepEqual([both.header(), last.header()], [null, { userVersion: 7, applicationId: 0 }]);
});

test("a stream starts and ends where it is told", async () => {
  const { path, checkpoint } = await site();
  const [table, a] = await all(changes(path));
  assert.deepEqual(await bodies(changes(path, { from: table.position, until: a.position })), ["a"]);
  assert.deepEqual(await all(changes(path, { from: "now" })), []);
  await checkpoint();
  assert.deepEqual((await rowChanges(changes(path, { snapshot: true }))).map((change) => change.op), ["read", "read"]);
});

test("tables and columns are chosen and hidden", async () => {
  const { db, path } = await site();
  await db.exec("CREATE TABLE users(email, ssn); INSERT INTO users VALUES('a@example.com', '123')");
  assert.deepEqual(await bodies(changes(path, { exclude: ["u*"] })), ["a", "b"]);
  const hidden = await rowChanges(changes(path, { tables: ["users"], excludeColumns: ["*.ssn"], hashColumns: ["users.email"], hashKey: "a secret of 20 bytes" }));
  assert.deepEqual(hidden.map((change) => change.row), [{ email: createHmac("sha256", "a secret of 20 bytes").update("a@example.com").digest("hex") }]);
});

test("a copy is hidden, unless that is overruled", async () => {
  const { db, path } = await site();
  await db.exec("CREATE TABLE users(name, ssn); INSERT INTO users VALUES('ann', '123-45-6789'); CREATE TABLE people AS SELECT name, ssn AS tax FROM users");
  const rows = async (options: Parameters<typeof changes>[1]) => (await rowChanges(changes(path, { tables: ["people"], asStored: true, ...options }))).map((change) => change.row);
  assert.deepEqual(await rows({ includeColumns: ["users.name"] }), [{ name: "ann" }]);
  assert.deepEqual(await rows({ excludeColumns: ["users.ssn"], showColumns: ["people.tax"] }), [{ name: "ann", tax: "123-45-6789" }]);
});

test("an archive bridges a checkpoint and gives times", async () => {
  const { path, archive, backUp, checkpoint } = await site();
  const [[, a, b], since] = [await all(changes(path)), new Date()];
  backUp();
  await checkpoint();
  assert.deepEqual(await bodies(changes(path, { from: a.position, until: b.position, archive })), ["b"]);
  const [{ time }] = await all(changes(archive, { since }));
  assert(time && since <= time && time <= new Date());
});

test("keys open a database and are in no argument", async () => {
  const { folder, path } = await site(KEY);
  const keyFile = join(folder, "key");
  writeFileSync(keyFile, KEY);
  for (const options of [{ keyFile, cipher: "aegis256", hashKeyFile: keyFile }, { key: Buffer.from(KEY, "hex") }]) assert.deepEqual(await bodies(changes(path, options)), ["a", "b"]);
  const stream = changes(path, { follow: true, pollMs: 5, key: KEY, hashColumns: ["notes.body"], hashKey: "hush-hush, 16 bytes" });
  await next(stream);
  const [{ words }] = children(path);
  await stream.return();
  assert.deepEqual(words.filter((word) => word.includes(KEY) || word.includes("hush-hush")), []);
  for (const key of [undefined, "ff".repeat(32)]) await assert.rejects(all(changes(path, { key })), EncryptionKeyError);
});

test("a gap is an error or a snapshot", async () => {
  const { path, add, checkpoint } = await site();
  const [, { position: from }] = await all(changes(path));
  await checkpoint();
  await add("c");
  await assert.rejects(all(changes(path, { from })), GapError);
  const [snapshot, ...others] = await all(changes(path, { from, onGap: "snapshot", onMessage() {} }));
  assert.deepEqual([snapshot.snapshot, typeof snapshot.gap, others], [true, "string", []]);
  assert.deepEqual(await bodies([snapshot]), ["a", "b", "c"]);
  await add("d");
  const [after] = await all(changes(path, { from: snapshot.position }));
  assert.deepEqual([after.gap, await bodies([after])], [null, ["d"]]);
});

test("damage is an error after the sound transactions", async () => {
  const { db, path, add } = await site();
  for (const body of ["victim", "d", "e"]) await add(body);
  await db.close();
  overwrite(`${path}-log`, "victim", "VICTIM");
  const stream = changes(path);
  assert.deepEqual(await bodies([await next(stream), await next(stream), await next(stream)]), ["a", "b"]);
  await assert.rejects(stream.next(), CorruptError);
});

test("other mistakes are named", async () => {
  const { path } = await site();
  await assert.rejects(all(changes("--missing")), (error) => error instanceof MvccLogError && error.message.includes("--missing"));
  await assert.rejects(all(changes(path, { from: "yesterday" })), { name: "UsageError", message: /not a position/ });
  await assert.rejects(all(changes(path, { excludeColumn: ["*.ssn"] } as ChangesOptions)), { name: "UsageError", message: /excludeColumn/ });
  const said: string[] = [];
  await all(changes(path, { tables: ["nothing"], onMessage: (message, level) => said.push(`${level}: ${message}`) }));
  assert.match(said.join(), /^warning: no table matches/);
});

test("a huge transaction is read in a heap that it would not fit", async () => {
  const count = `for await (const { changes: rows } of changes(path, { snapshot: true })) {
    let count = 0;
    for await (const _ of rows) count++;
    console.log(String(count));
  }`;
  assert.equal(execFileSync(process.execPath, ["--max-old-space-size=32", ...script(await huge(), count)], { encoding: "utf8" }), "4002\n1\n");
});

test("a huge transaction never passes for a shorter one", async () => {
  const path = await huge();
  const [snapshot, small] = await all(changes(path, { snapshot: true }));
  assert.deepEqual(await bodies([small, small]), ["last", "last"]);
  await assert.rejects(all(snapshot.changes), UsageError);

  const stream = changes(path, { snapshot: true });
  const { changes: rows } = await next(stream);
  assert.throws(() => [...rows], UsageError);
  const begun = rows[Symbol.asyncIterator]();
  await next(begun);
  await all(stream);
  await assert.rejects(all({ [Symbol.asyncIterator]: () => begun }), UsageError);

  const closed = changes(path, { snapshot: true });
  const left = await next(closed);
  await closed.return();
  await assert.rejects(all(left.changes), /closed/);
});
