/** `restore`, judged by the engine. */

import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { test } from "node:test";

import { changes, EncryptionKeyError, restore } from "mvcc-log";

import { all, KEY, open, site } from "./support.js";

async function bodiesIn(path: string, key?: string) {
  const db = await open(path, key);
  const rows = (await db.all("SELECT body FROM notes")) as { body: string }[];
  await db.close();
  return rows.map((row) => row.body);
}

test("each point is restored", async () => {
  const { archive, out, add, backUp } = await site();
  assert.equal(await restore(archive, out, { ifArchived: true }), null);
  backUp();
  await add("c");
  backUp();
  const [a, b, { position, commitTs, time }] = (await all(changes(archive))).slice(-3);

  assert.deepEqual(await restore(archive, out, { dryRun: true }), { position, commitTs, time });
  assert(!existsSync(out));
  await restore(archive, out, { ifMissing: true });
  assert.equal(await restore(archive, out, { ifMissing: true }), null);
  await assert.rejects(restore(archive, out), /--force/);
  assert.deepEqual(await bodiesIn(out), ["a", "b", "c"]);
  const points = [{ at: b.time ?? "" }, { before: b.position }, { until: a.position }];
  const restored = [];
  for (const point of points) {
    await restore(archive, out, { force: true, ...point });
    restored.push(await bodiesIn(out));
  }
  assert.deepEqual(restored, [["a", "b"], ["a"], ["a"]]);
});

test("an encrypted archive needs its key", async () => {
  const { archive, out, backUp } = await site(KEY);
  backUp();
  await assert.rejects(restore(archive, out), EncryptionKeyError);
  await restore(archive, out, { key: KEY });
  assert.deepEqual(await bodiesIn(out, KEY), ["a", "b"]);
});
