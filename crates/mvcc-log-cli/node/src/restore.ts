/** `restore`: a database from an archive. */

import { flags, linesOf, type RunOptions } from "./child.js";
import { commitOf, parse, type Commit } from "./events.js";

/** The options of `mvcc-log restore`. */
export interface RestoreOptions extends RunOptions {
  at?: Date | string;
  until?: string;
  before?: string;
  ifMissing?: boolean;
  ifArchived?: boolean;
  force?: boolean;
  dryRun?: boolean;
}

/** The last commit that a restored database has. */
export interface Restored {
  position: string;
  commitTs: number | bigint;
  time: Date | null;
}

/** Writes a database that Turso opens. Null means that `ifMissing` or `ifArchived` said not to. */
export async function restore(archive: string, out: string, options: RestoreOptions = {}): Promise<Restored | null> {
  const { at, until, before, ifMissing, ifArchived, force, dryRun, ...running } = options;
  const words = flags({ at, until, before, "if-missing": ifMissing, "if-archived": ifArchived, force, "dry-run": dryRun });
  let restored = null;
  for await (const line of linesOf(["restore", "--json", ...words, "--", archive, out], running, "SIGTERM")) {
    restored = commitOf(parse<Commit>(line));
  }
  return restored;
}
