/** `query`, `history` and `undo`, judged by the engine. */

import assert from "node:assert/strict";
import { test } from "node:test";

import { history, query, undo } from "mvcc-log";

import { all, site } from "./support.js";

test("a bad update is found and undone", async () => {
  const { db, path } = await site();
  await db.exec("CREATE TABLE who(name)");
  await db.exec("BEGIN; UPDATE notes SET body = 'é' WHERE rowid = 1; INSERT INTO who VALUES('deploy'); COMMIT");
  const [born, { change, meta, position }] = await history(path, "notes", { rowid: 1 }, { metaTable: "who" });
  assert.deepEqual([born.meta, meta, change.oldRow?.body], [{}, { name: "deploy" }, "a"]);
  const select = "SELECT body, 9007199254740993 AS wide FROM notes WHERE rowid = 1";
  assert.deepEqual(await all(query(path, select, { before: position })), [{ body: "a", wide: 9007199254740993n }]);
  await db.exec(await undo(path, { position, tables: ["notes"] }));
  assert.deepEqual(await db.all("SELECT body FROM notes"), [{ body: "a" }, { body: "b" }]);
  await assert.rejects(all(query(path, "DELETE FROM notes")), /only reads/);
  await assert.rejects(undo(path, { position, tables: [] }), /is empty/);
  await assert.rejects(history(path, "notes", 1 as never), { name: "UsageError" });
});
