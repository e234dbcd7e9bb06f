/** `query`, `history` and `undo`: what a database held, and how to put it back. */

import { flags, linesOf, type RunOptions } from "./child.js";
import { UsageError } from "./errors.js";
import { changeOf, commitOf, parse, rowOf, type Change, type Commit, type JsonRow, type Row, type RowEvent } from "./events.js";

/** What all three take. */
export interface PastOptions extends RunOptions {
  /** A position or a time. */
  until?: Date | string;
  archive?: string;
}

/** The options of `mvcc-log query`. */
export interface QueryOptions extends PastOptions {
  at?: Date | string;
  before?: string;
  asStored?: boolean;
  safeIntegers?: boolean;
}

/** The options of `mvcc-log history`. */
export interface HistoryOptions extends PastOptions {
  metaTable?: string;
  asStored?: boolean;
  safeIntegers?: boolean;
}

/** The options of `mvcc-log undo`. It takes one of `position`, `from` and `since`. */
export interface UndoOptions extends PastOptions {
  position?: string;
  from?: string;
  since?: Date | string;
  tables?: readonly string[];
  exclude?: readonly string[];
  overwrite?: boolean;
}

/** The values of a row's primary key, or its rowid. */
export type RowChoice = readonly (number | bigint | string | Uint8Array)[] | { rowid: number | bigint };

/** What one commit did to a row. */
export interface Version {
  change: Change;
  position: string;
  commitTs: number | bigint;
  time: Date | null;
  meta: Record<string, string>;
}

/** The rows of a read-only statement, as they are found. */
export async function* query(source: string, sql: string, options: QueryOptions = {}): AsyncGenerator<Row, void> {
  const { at, until, before, archive, asStored, safeIntegers, ...running } = options;
  const words = flags({ at, until, before, archive, "as-stored": asStored });
  for await (const line of linesOf(["query", "--format=json", ...words, "--", source, sql], running)) {
    yield rowOf(parse<JsonRow>(line, safeIntegers)) ?? {};
  }
}

/** Each version of one row, oldest first. */
export async function history(source: string, table: string, row: RowChoice, options: HistoryOptions = {}): Promise<Version[]> {
  const { until, archive, metaTable, asStored, safeIntegers, ...running } = options;
  if (typeof row !== "object") throw new UsageError("give the key's values as an array, such as [7], or give { rowid }");
  const rowid = "rowid" in row ? String(row.rowid) : undefined;
  const values = "rowid" in row ? [] : row.map((value) => (value instanceof Uint8Array ? Buffer.from(value).toString("hex") : String(value)));
  const words = flags({ rowid, until, archive, "meta-table": metaTable, "as-stored": asStored });
  const versions = [];
  for await (const line of linesOf(["history", "--format=json", ...words, "--", source, table, ...values], running)) {
    const event = parse<RowEvent & Commit & Pick<Version, "meta">>(line, safeIntegers);
    versions.push({ change: changeOf(event), ...commitOf(event), meta: event.meta });
  }
  return versions;
}

/** The SQL script that reverses one commit, or those after a start. Nothing is changed. */
export async function undo(source: string, options: UndoOptions): Promise<string> {
  const { position, from, since, until, tables, exclude, overwrite, archive, ...running } = options;
  if (tables?.length === 0) throw new UsageError("`tables` is empty; leave it out to undo all tables");
  const words = flags({ from, since, until, table: tables, exclude, overwrite, archive });
  let script = "";
  for await (const line of linesOf(["undo", ...words, "--", source, ...(position === undefined ? [] : [position])], running)) {
    script += `${line}\n`;
  }
  return script;
}
