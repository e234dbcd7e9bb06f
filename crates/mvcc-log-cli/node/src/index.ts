/**
 * Read a Turso database's changes, and restore it from a backup.
 *
 * The work is done by the `mvcc-log` binary, in a child process. That is on purpose: a process loses its POSIX lock on a
 * file when it closes any descriptor of it, so reading the database's files here would take the engine's lock away.
 */

export { binaryPath, type RunOptions } from "./child.js";
export { CorruptError, EncryptionKeyError, GapError, MvccLogError, UsageError } from "./errors.js";
export { RawText, type Change, type Header, type Row, type SchemaChange, type Value } from "./events.js";
export { history, query, undo } from "./past.js";
export type { HistoryOptions, PastOptions, QueryOptions, RowChoice, UndoOptions, Version } from "./past.js";
export { restore, type Restored, type RestoreOptions } from "./restore.js";
export { changes, type ChangesOptions } from "./stream.js";
export type { Changes, Transaction } from "./transaction.js";
