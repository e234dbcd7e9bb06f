/** The command's JSON events as native values. */

import { UsageError } from "./errors.js";

/** A TEXT value that is not UTF-8. */
export class RawText {
  constructor(readonly bytes: Uint8Array) {}
}

/** An integer is a `number` where that is exact and a `bigint` beyond, or always with `safeIntegers`. A BLOB is a `Buffer`. */
export type Value = null | number | bigint | string | Uint8Array | RawText;
export type Row = Record<string, Value>;

/** What a transaction did to one row. `read` is a row of a snapshot. */
export interface Change {
  op: "read" | "insert" | "update" | "delete";
  table: string;
  rowid: number | bigint;
  /** The primary key, if the table has one. */
  key: Row | null;
  /** The former key, if an update changed it. */
  oldKey: Row | null;
  /** Null for a delete. */
  row: Row | null;
  /** The row before an update or delete, with `beforeImages`. */
  oldRow: Row | null;
}

/** A table, index, view or trigger that was created, altered or dropped. */
export interface SchemaChange {
  action: "create" | "alter" | "drop";
  type: string;
  name: string;
  sql: string | null;
  oldName: string | null;
  oldSql: string | null;
}

/** The two values of the database's header that an application sets. */
export interface Header {
  userVersion: number;
  applicationId: number;
}

type JsonInteger = number | { integer: string };
type JsonValue = null | string | JsonInteger | { real: string } | { base64: string } | { text_base64: string };
export type JsonRow = Record<string, JsonValue>;

export interface Commit {
  position: string;
  commit_ts: JsonInteger;
  time?: string | null;
}
export type Begin = Commit & { op: "begin"; snapshot: boolean; meta: Record<string, string> };
export type Between = Begin | { op: "gap"; reason: string } | { op: "checkpoint"; position: string };

export type RowEvent = Pick<Change, "op" | "table"> & { rowid: JsonInteger } & Partial<Record<"key" | "old_key" | "row" | "old_row", JsonRow>>;
type SchemaEvent = Pick<SchemaChange, "action" | "type" | "name"> & { op: "schema" } & Partial<Record<"sql" | "old_name" | "old_sql", string>>;
type HeaderEvent = { op: "header"; user_version: JsonInteger; application_id: JsonInteger };
export type Within = RowEvent | SchemaEvent | HeaderEvent | { op: "commit" };

/** Node 20's `JSON.parse` rounds long integers and hides their digits, so they are first rewritten as `{"integer":"…"}`. */
export function parse<Event>(line: string, safeIntegers = false): Event {
  if (!safeIntegers && !/\d{16}/.test(line)) return JSON.parse(line) as Event;
  // Strings are passed a quote or an escape at a time, since one pattern for a whole string overflows on a long one.
  let isInString = false;
  const tagged = line.replace(/\\.|"|-?\d[\d.eE+-]*/g, (token) => {
    if (token === '"') isInString = !isInString;
    const isWide = !isInString && /^-?\d+$/.test(token) && (safeIntegers || !Number.isSafeInteger(Number(token)));
    return isWide ? `{"integer":"${token}"}` : token;
  });
  return JSON.parse(tagged) as Event;
}

export function changeOf(event: RowEvent): Change {
  if ("values" in event || "key_values" in event) {
    throw new UsageError(`a log by itself does not tell the columns of table ${JSON.stringify(event.table)}; give the database file`);
  }
  const { op, table, rowid, key, old_key, row, old_row } = event;
  return { op, table, rowid: integerOf(rowid), key: rowOf(key), oldKey: rowOf(old_key), row: rowOf(row), oldRow: rowOf(old_row) };
}

export function schemaChangeOf({ action, type, name, sql, old_name, old_sql }: SchemaEvent): SchemaChange {
  return { action, type, name, sql: sql ?? null, oldName: old_name ?? null, oldSql: old_sql ?? null };
}

export function headerOf(event: HeaderEvent): Header {
  return { userVersion: Number(integerOf(event.user_version)), applicationId: Number(integerOf(event.application_id)) };
}

export function commitOf({ position, commit_ts, time }: Commit): { position: string; commitTs: number | bigint; time: Date | null } {
  return { position, commitTs: integerOf(commit_ts), time: time ? dateOf(time) : null };
}

/** Rounds the microseconds up, so that a restore to a commit's time has that commit. */
function dateOf(time: string): Date {
  return new Date(Date.parse(time) + (time.endsWith("000Z") ? 0 : 1));
}

function integerOf(value: JsonInteger): number | bigint {
  return typeof value === "number" ? value : BigInt(value.integer);
}

export function rowOf(columns: JsonRow | undefined): Row | null {
  return columns ? Object.fromEntries(Object.entries(columns).map(([name, value]) => [name, valueOf(value)])) : null;
}

function valueOf(value: JsonValue): Value {
  if (value === null || typeof value !== "object") return value;
  if ("integer" in value) return integerOf(value);
  if ("real" in value) return value.real === "inf" ? Infinity : -Infinity;
  if ("text_base64" in value) return new RawText(Buffer.from(value.text_base64, "base64"));
  return Buffer.from(value.base64, "base64");
}
