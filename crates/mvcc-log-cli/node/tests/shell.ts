/** An application on Node: runs each line of its input as a statement, and prints rows as JSON. */

import { createInterface } from "node:readline";

import { connect } from "@tursodatabase/database";

const db = await connect(process.argv[2]);
await db.exec("PRAGMA journal_mode = mvcc");
for await (const line of createInterface(process.stdin)) {
  const rows = line.trim() ? ((await db.all(line)) as object[]) : [];
  for (const row of rows) console.log(JSON.stringify(Object.values(row)));
}
