/** A database of the real engine, and a look at the machine's processes. */

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { mkdtempSync, readdirSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

import { connect } from "@tursodatabase/database";
import type { Change, Transaction } from "mvcc-log";

export const KEY = "0123456789abcdef".repeat(4);

const root = mkdtempSync(join(tmpdir(), "mvcc-log-"));
process.on("exit", () => rmSync(root, { recursive: true }));
// A failed test can leave a child that keeps this process alive, and the runner would catch an exception.
setTimeout(() => {
  console.error("the tests hang");
  process.exit(1);
}, 300_000).unref();

export async function open(path: string, hexkey?: string) {
  const anew = () => connect(path, hexkey ? { encryption: { cipher: "aegis256", hexkey }, experimental: ["encryption"] } : {});
  const first = await anew();
  await first.exec("PRAGMA journal_mode = mvcc");
  await first.close();
  return anew();
}

/** An open database in a new folder. Its log has three commits: the table, note "a" and note "b". */
export async function site(key?: string) {
  const folder = mkdtempSync(join(root, "site-"));
  const [path, archive, positionFile, out] = ["app.db", "backups", "app.position", "out.db"].map((name) => join(folder, name));
  const db = await open(path, key);
  const add = (body: unknown) => db.run("INSERT INTO notes(body) VALUES(?)", [body]);
  const checkpoint = () => db.exec("PRAGMA wal_checkpoint(TRUNCATE)");
  // This is the command as npm has installed it.
  const backUp = () => execFileSync("node_modules/.bin/mvcc-log", ["backup", path, archive], { env: { ...process.env, MVCC_LOG_KEY: key }, stdio: "pipe" });
  await db.exec("CREATE TABLE notes(id INTEGER PRIMARY KEY, body)");
  await add("a");
  await add("b");
  return { db, folder, path, archive, positionFile, out, add, checkpoint, backUp };
}

let hugePath: string | undefined;

/** An archive whose snapshot is 4,002 rows and 48 MB of events, with one small commit after it. */
export async function huge() {
  if (hugePath) return hugePath;
  const { db, archive, add, checkpoint, backUp } = await site();
  await db.exec("INSERT INTO notes(body) SELECT hex(zeroblob(6000)) FROM generate_series(1, 4000)");
  await checkpoint();
  await add("last");
  await db.close();
  backUp();
  return (hugePath = archive);
}

export async function all<T>(items: AsyncIterable<T>) {
  const found = [];
  for await (const item of items) found.push(item);
  return found;
}

export async function next<T>(items: AsyncIterator<T, unknown>) {
  const result = await items.next();
  assert(!result.done);
  return result.value;
}

export async function rowChanges(transactions: AsyncIterable<Transaction> | Transaction[]) {
  const found: Change[] = [];
  for await (const transaction of transactions) found.push(...(await all(transaction.changes)));
  return found;
}

export async function bodies(transactions: AsyncIterable<Transaction> | Transaction[]) {
  return (await rowChanges(transactions)).map((change) => change.row?.body);
}

/** Each running mvcc-log that reads `path`. */
export function children(path: string) {
  return readdirSync("/proc").flatMap((pid) => {
    try {
      const words = readFileSync(`/proc/${Number(pid)}/cmdline`, "utf8").split("\0");
      return words[0].endsWith("/mvcc-log") && words.includes(path) ? [{ pid: Number(pid), words }] : [];
    } catch {
      return [];
    }
  });
}

export async function eventually(condition: () => boolean) {
  for (const deadline = Date.now() + 120_000; !condition(); await sleep(10)) assert(Date.now() < deadline, "the condition never came true");
}

/** Node's arguments for a script that has `changes`, and `path` as that name. */
export function script(path: string, code: string) {
  return ["--input-type=module", "--eval", `import { changes } from "mvcc-log"; const path = ${JSON.stringify(path)}; ${code}`];
}
