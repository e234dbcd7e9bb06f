/** A transaction, whose rows are in memory if they are few and still in the pipe if they are many. */

import type { Child } from "./child.js";
import { MvccLogError, UsageError } from "./errors.js";
import { changeOf, commitOf, headerOf, parse, schemaChangeOf } from "./events.js";
import type { Begin, Change, Header, SchemaChange, Within } from "./events.js";

/** A transaction is read ahead until its rows' events come to this many characters. */
const MAX_HELD_LENGTH = 4 * 1024 * 1024;
const TOO_LARGE = "this transaction is too large to be kept; read its changes once, with `for await`, before taking the next transaction";

/** A transaction's rows. Those of a large one can be read only once, with `for await`, before the next one. */
export type Changes = AsyncIterable<Change> & Iterable<Change>;

/** One commit, or a snapshot. */
export interface Transaction {
  /** Give it as `from` to go on after this transaction. */
  readonly position: string;
  readonly commitTs: number | bigint;
  /** When a backup saw the commit, if the source is an archive or has one. */
  readonly time: Date | null;
  readonly meta: Record<string, string>;
  /** This is the whole database, so forget what came before. */
  readonly snapshot: boolean;
  /** Why changes were missed, on the snapshot that makes up for them. */
  readonly gap: string | null;
  /** They take effect before the rows. A dropped table's rows give no change. */
  readonly schemaChanges: SchemaChange[];
  readonly changes: Changes;
  /** The header, if the transaction logged it. It comes last, so read the changes first. */
  header(): Header | null;
}

/** @internal Reads the events between a begin and its commit. */
export class TransactionReader implements Changes {
  readonly #child: Child;
  readonly #safeIntegers: boolean;
  readonly #schema: SchemaChange[] = [];
  #header: Header | null = null;
  readonly #held: Change[] = [];
  #isCommitted = false;
  #isStreamed = false;
  #isCutShort = false;
  /** The latest read. Each waits for the one before, so a failure lasts and a consumer that catches it cannot get past. */
  #reading: Promise<unknown> = Promise.resolve();

  constructor(child: Child, safeIntegers: boolean) {
    this.#child = child;
    this.#safeIntegers = safeIntegers;
  }

  async start(begin: Begin, gap: string | null): Promise<Transaction> {
    for (let heldLength = 0; !this.#isCommitted && heldLength < MAX_HELD_LENGTH; ) {
      const row = await this.#read();
      if (!row) continue;
      this.#held.push(row.change);
      heldLength += row.length;
    }
    const header = (): Header | null => {
      if (!this.#isCommitted) throw new UsageError("the header of a large transaction is known only after its changes have been read");
      return this.#header;
    };
    return { ...commitOf(begin), meta: begin.meta, snapshot: begin.snapshot, gap, schemaChanges: this.#schema, changes: this, header };
  }

  async skipRest(): Promise<void> {
    while (!this.#isCommitted) {
      if (await this.#read()) this.#isCutShort = true;
    }
  }

  [Symbol.iterator](): Iterator<Change> {
    if (!this.#isCommitted || this.#isStreamed || this.#isCutShort) throw new UsageError(TOO_LARGE);
    return this.#held.values();
  }

  async *[Symbol.asyncIterator](): AsyncIterator<Change> {
    if (this.#isCommitted || this.#isStreamed) {
      yield* { [Symbol.iterator]: () => this[Symbol.iterator]() };
      return;
    }
    this.#isStreamed = true;
    yield* this.#held.splice(0);
    while (!this.#isCommitted) {
      const row = await this.#read();
      if (row) yield row.change;
    }
    if (this.#isCutShort) throw new UsageError(TOO_LARGE);
  }

  /** Takes one event, and gives it if it is a row. */
  #read(): Promise<{ change: Change; length: number } | undefined> {
    const read = this.#reading.then(async () => {
      if (this.#isCommitted) return undefined;
      const line = await this.#child.line();
      if (line === undefined) throw new MvccLogError("mvcc-log ended within a transaction");
      const event = parse<Within>(line, this.#safeIntegers);
      if (event.op === "commit") this.#isCommitted = true;
      else if (event.op === "schema") this.#schema.push(schemaChangeOf(event));
      else if (event.op === "header") this.#header = headerOf(event);
      else return { change: changeOf(event), length: line.length };
      return undefined;
    });
    this.#reading = read;
    return read;
  }
}
