/** The position file: delivery is at least once. */

import assert from "node:assert/strict";
import { existsSync, openSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { test } from "node:test";

import { changes } from "mvcc-log";

import { all, bodies, children, eventually, huge, next, site } from "./support.js";

const read = (file: string | number) => readFileSync(file, "utf8").trim();

test("a run goes on where the last one ended", async () => {
  const { path, positionFile, add } = await site();
  const run = () => bodies(changes(path, { snapshot: true, positionFile }));
  assert.deepEqual([await run(), await run()], [["a", "b"], []]);
  await add("c");
  assert.deepEqual(await run(), ["c"]);
});

test("the file is replaced only after the consumer has finished", async () => {
  const { folder, path, positionFile } = await site();
  const stream = changes(path, { positionFile });
  const table = await next(stream);
  assert(!existsSync(positionFile));
  const a = await next(stream);
  const earlier = openSync(positionFile, "r");
  await next(stream);
  await stream.return();
  assert.deepEqual([read(earlier), read(positionFile)], [table.position, a.position]);
  assert.deepEqual(await bodies(changes(path, { positionFile })), ["b"]);
  assert.deepEqual(readdirSync(folder).filter((name) => name.includes("position")), ["app.position"]);
});

test("the file moves at a checkpoint", async () => {
  const { path, positionFile, add, checkpoint } = await site();
  const stop = new AbortController();
  // With `singleWriter`, a follower that is starved of the processor crosses it too.
  const stream = changes(path, { follow: true, singleWriter: true, positionFile, signal: stop.signal });
  const [, , last] = [await next(stream), await next(stream), await next(stream)];
  const stopped = assert.rejects(stream.next(), { name: "AbortError" });
  await eventually(() => read(positionFile) === last.position);
  await checkpoint();
  await eventually(() => read(positionFile) !== last.position);
  stop.abort();
  await stopped;
  await add("c");
  assert.deepEqual(await bodies(changes(path, { positionFile })), ["c"]);
});

test("a transaction that is cut off is not passed, even if its error is caught", async () => {
  const [path, { positionFile }] = [await huge(), await site()];
  const stream = changes(path, { snapshot: true, positionFile });
  const snapshot = await next(stream);
  process.kill(children(path)[0].pid, "SIGKILL");
  await assert.rejects(all(snapshot.changes), /killed by SIGKILL/);
  await assert.rejects(stream.next(), /killed by SIGKILL/);
  assert(!existsSync(positionFile));
});

test("a file from an editor is read, and one without a position is refused", async () => {
  const { path, positionFile } = await site();
  const [, a] = await all(changes(path));
  await assert.rejects(all(changes(path, { positionFile: `${positionFile}/position` })), /folder does not exist/);
  writeFileSync(positionFile, `\ufeff${a.position}\r\n`);
  assert.deepEqual(await bodies(changes(path, { positionFile })), ["b"]);
  for (const contents of ["", "now", Buffer.alloc(50), Buffer.from(a.position, "utf16le")]) {
    writeFileSync(positionFile, contents);
    await assert.rejects(all(changes(path, { positionFile })), /app\.position: this is not a position/);
  }
});
