/** The child: it follows, it waits for its consumer, it ends with its loop, and it leaves the engine's lock alone. */

import assert from "node:assert/strict";
import { spawn, spawnSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { test } from "node:test";

import { changes, restore } from "mvcc-log";

import { all, bodies, children, eventually, huge, next, script, site } from "./support.js";

test("a follower gives later commits and ends with a break", async () => {
  const { path, add } = await site();
  const seen = [];
  for await (const transaction of changes(path, { follow: true })) {
    assert.equal(children(path).length, 1);
    seen.push(...(await bodies([transaction])));
    if (seen.length === 2) await add("c");
    if (seen.length === 3) break;
  }
  assert.deepEqual([seen, children(path)], [["a", "b", "c"], []]);
});

test("an exception or an abort ends the child", async () => {
  const { path } = await site();
  await assert.rejects(async () => {
    for await (const { position } of changes(path, { follow: true })) throw new RangeError(position);
  }, RangeError);
  assert.deepEqual(children(path), []);

  const stop = new AbortController();
  const stopped = assert.rejects(all(changes(path, { follow: true, signal: stop.signal })), RangeError);
  await eventually(() => children(path).length === 1);
  stop.abort(new RangeError());
  await stopped;
  assert.deepEqual(children(path), []);
});

test("an idle child ends when its parent is killed", async (context) => {
  const { path } = await site();
  const parent = spawn(process.execPath, script(path, "for await (const _ of changes(path, { follow: true })) console.log();"));
  context.after(() => parent.kill("SIGKILL"));
  let printed = "";
  parent.stdout.on("data", (chunk) => (printed += String(chunk)));
  await eventually(() => printed === "\n\n\n");
  assert.equal(children(path).length, 1);
  parent.kill("SIGKILL");
  await eventually(() => children(path).length === 0);
});

test("a follower that is stopped from outside does not look finished", async () => {
  const { path } = await site();
  const stream = changes(path, { follow: true });
  await next(stream);
  process.kill(children(path)[0].pid, "SIGTERM");
  await assert.rejects(all(stream), /stopped by a signal/);
});

test("a slow consumer holds the child back", async () => {
  const path = await huge();
  const slow = changes(path, { snapshot: true });
  const [snapshot, waiting] = [await next(slow), children(path)];
  // A child that nothing held would end before one that starts later.
  assert.equal((await all(changes(path, { snapshot: true }))).length, 2);
  assert.deepEqual([waiting.length, children(path)], [1, waiting]);
  assert.equal((await all(snapshot.changes)).length, 4002);
  await slow.return();
});

test("a consumer that is slower than the child's exit loses nothing", async () => {
  const { path, add } = await site();
  const added = Array.from({ length: 8 }, (_, index) => String(index).repeat(10_000));
  for (const body of added) await add(body);
  const stream = changes(path);
  await next(stream);
  await eventually(() => children(path).length === 0);
  assert.deepEqual(await bodies(stream), ["a", "b", ...added]);
});

test("the engine keeps its lock", async () => {
  const { db, path, archive, backUp } = await site();
  const rival = script(path, 'await (await import("@tursodatabase/database")).connect(path);');
  const isLocked = () => spawnSync(process.execPath, rival, { encoding: "utf8" }).stderr.includes("locked by another process");
  backUp();
  assert.deepEqual(await bodies(changes(path, { snapshot: true, beforeImages: true })), ["a", "b"]);
  await assert.rejects(restore(archive, path, { force: true }), /open/);
  assert(isLocked());
  // This is what a client inside the process would do.
  for (const suffix of ["", "-log", "-wal"]) readFileSync(path + suffix);
  assert(!isLocked());
  await db.close();
});
