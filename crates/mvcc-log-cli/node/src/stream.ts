/** `changes`: a source's transactions, and the position file that follows the consumer. */

import { statSync } from "node:fs";
import { resolve } from "node:path";

import { Child, flags, type RunOptions } from "./child.js";
import { MvccLogError } from "./errors.js";
import { parse, type Between } from "./events.js";
import { loadPosition, savePosition } from "./position.js";
import { TransactionReader, type Transaction } from "./transaction.js";

/** The options of `mvcc-log changes`. */
export interface ChangesOptions extends RunOptions {
  snapshot?: boolean;
  follow?: boolean;
  /**
   * Keeps the consumer's place, and once it exists overrules `snapshot`, `from` and `since`. It is written when the loop
   * comes back for more, so a transaction that was left by `break`, an exception or a crash comes again.
   */
  positionFile?: string;
  /** A position, or `"now"`. */
  from?: string;
  since?: Date | string;
  until?: string;
  onGap?: "fail" | "snapshot";
  archive?: string;
  tables?: readonly string[];
  exclude?: readonly string[];
  beforeImages?: boolean;
  includeColumns?: readonly string[];
  excludeColumns?: readonly string[];
  showColumns?: readonly string[];
  asStored?: boolean;
  hashColumns?: readonly string[];
  /** Without it, `MVCC_LOG_HASH_KEY` counts. */
  hashKey?: string;
  hashKeyFile?: string;
  singleWriter?: boolean;
  pollMs?: number;
  /** Makes every integer a `bigint`, so that it differs from a real. */
  safeIntegers?: boolean;
}

/** The transactions of a database, a log or an archive. The child starts with the first of them, and ends with the loop. */
export async function* changes(source: string, options: ChangesOptions = {}): AsyncGenerator<Transaction, void> {
  const { positionFile, snapshot, from, since, safeIntegers = false, ...reading } = options;
  const { follow, until, onGap, archive, singleWriter, pollMs, beforeImages, ...choosing } = reading;
  const { tables, exclude, includeColumns, showColumns, asStored, excludeColumns, hashColumns, hashKeyFile, ...running } = choosing;
  const file = positionFile === undefined ? undefined : resolve(positionFile);
  const saved = file === undefined ? undefined : await loadPosition(file);
  const words = flags({
    ...(saved === undefined ? { snapshot, from, since } : { from: saved }),
    follow,
    until,
    "on-gap": onGap,
    archive,
    times: archive !== undefined || isArchive(source),
    table: tables,
    exclude,
    "before-images": beforeImages,
    "include-column": includeColumns,
    "show-column": showColumns,
    "as-stored": asStored,
    "exclude-column": excludeColumns,
    "hash-column": hashColumns,
    "hash-key-file": hashKeyFile,
    "single-writer": singleWriter,
    poll: pollMs,
  });
  const child = new Child(["changes", "--begins", "--checkpoints", "--watch-stdin", ...words, "--", source], running);
  try {
    let gap: string | null = null;
    for (let line; (line = await child.line()) !== undefined; ) {
      const event = parse<Between>(line, safeIntegers);
      if (event.op === "gap") {
        gap = event.reason;
        continue;
      }
      if (event.op === "begin") {
        const reader: TransactionReader = new TransactionReader(child, safeIntegers);
        yield await reader.start(event, gap);
        await reader.skipRest();
        gap = null;
      }
      // A checkpoint moves the position too, since it cuts the log that the last one was in.
      if (file !== undefined) await savePosition(file, event.position);
    }
  } finally {
    await child.close();
  }
  if (follow && until === undefined) throw new MvccLogError("mvcc-log was stopped by a signal while it was following");
}

function isArchive(source: string): boolean {
  return source.includes("://") || (statSync(source, { throwIfNoEntry: false })?.isDirectory() ?? false);
}
