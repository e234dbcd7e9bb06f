/** Runs the binary, and reads what it prints. */

import { spawn, type ChildProcessWithoutNullStreams } from "node:child_process";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";

import { BY_EXIT_CODE, MvccLogError, UsageError } from "./errors.js";

/** The `mvcc-log` binary of this package. */
export const binaryPath = fileURLToPath(new URL("../bin/mvcc-log", import.meta.url));

/** What every call takes. */
export interface RunOptions {
  /** The key of an encrypted database, as hex or bytes. Without it, `MVCC_LOG_KEY` counts. */
  key?: string | Uint8Array;
  keyFile?: string;
  cipher?: string;
  /** The key of a sealed archive. Without it, `MVCC_LOG_ARCHIVE_KEY` counts. */
  archiveKeyFile?: string;
  /** Ends the child, even while it is waited for. The loop or promise then throws the signal's reason. */
  signal?: AbortSignal;
  /** Takes the command's notes and warnings. By default, warnings go to `process.emitWarning`. */
  onMessage?: (message: string, level: "note" | "warning") => void;
}

type Option = boolean | number | string | Date | readonly string[] | null | undefined;

/** Options as the command's long flags. */
export function flags(options: Record<string, Option>): string[] {
  return Object.entries(options).flatMap(([name, value]) => {
    if (value === undefined || value === null || typeof value === "boolean") return value ? [`--${name}`] : [];
    return [value instanceof Date ? value.toISOString() : value].flat().map((item) => `--${name}=${item}`);
  });
}

/** Takes the options that are left once the known ones are named. A misspelt one could expose a column or lose a position. */
export function refuseUnknown(options: object): void {
  const [name] = Object.keys(options);
  if (name !== undefined) throw new UsageError(`there is no option ${JSON.stringify(name)}`);
}

const NEWLINE = 10;
const MAX_COMPLAINTS = 20;

/** @internal A run of the binary. Its output is read only on demand, so a slow consumer fills the pipe and stops it. */
export class Child {
  readonly #process: ChildProcessWithoutNullStreams;
  readonly #chunks: AsyncIterator<Buffer, undefined>;
  /** Settles once the process has gone, with why it failed if it did. */
  readonly #ended: Promise<MvccLogError | undefined>;
  readonly #signal: AbortSignal | undefined;
  readonly #complaints: string[] = [];
  /** The end of the latest chunk that has not been given out. */
  #unread: Buffer = Buffer.alloc(0);
  #isClosed = false;

  /** `stopSignal` is SIGTERM for a run that has files to remove. */
  constructor(
    [command, ...words]: string[],
    { key, keyFile, cipher, archiveKeyFile, signal, onMessage = emitWarning, hashKey, ...unknown }: RunOptions & { hashKey?: string },
    readonly stopSignal: NodeJS.Signals = "SIGKILL",
  ) {
    refuseUnknown(unknown);
    signal?.throwIfAborted();
    // Keys go in the child's environment, since every user of the machine can read its arguments.
    const env = { ...process.env };
    if (key !== undefined) env.MVCC_LOG_KEY = key instanceof Uint8Array ? Buffer.from(key).toString("hex") : key;
    if (hashKey !== undefined) env.MVCC_LOG_HASH_KEY = hashKey;
    const all = [command, "--log-format=json", ...flags({ "key-file": keyFile, cipher, "archive-key-file": archiveKeyFile }), ...words];
    // Detached, because Ctrl-C is for the consumer, which then ends the child.
    this.#process = spawn(binaryPath, all, { env, detached: true, signal, killSignal: stopSignal });
    this.#signal = signal;
    this.#ended = new Promise((resolve) => {
      this.#process.on("error", (error) => this.#complaints.push(error.message));
      this.#process.on("close", (code, killer) => resolve(code === 0 ? undefined : this.#failure(code, killer)));
    });
    this.#chunks = this.#process.stdout[Symbol.asyncIterator]() as AsyncIterator<Buffer, undefined>;
    createInterface(this.#process.stderr).on("line", (line) => {
      // What the command says of its arguments is plain text.
      const { level, message } = /^\{.*\}$/.test(line) ? (JSON.parse(line) as Record<string, string>) : { level: "ERROR", message: line };
      if (level !== "ERROR") onMessage(message, level === "WARN" ? "warning" : "note");
      else if (this.#complaints.length < MAX_COMPLAINTS) this.#complaints.push(message);
    });
  }

  /** The next whole line, or undefined after a run that succeeded. */
  async line(): Promise<string | undefined> {
    const pieces: Buffer[] = [];
    for (;;) {
      this.#signal?.throwIfAborted();
      if (this.#isClosed) throw new UsageError("the stream is closed; read a large transaction's changes inside the loop that gave it");
      const end = this.#unread.indexOf(NEWLINE);
      if (end >= 0) {
        pieces.push(this.#unread.subarray(0, end));
        this.#unread = this.#unread.subarray(end + 1);
        return Buffer.concat(pieces).toString();
      }
      pieces.push(this.#unread);
      const { value: chunk } = await this.#chunks.next();
      if (chunk === undefined) break;
      this.#unread = chunk;
    }
    const failure = await this.#ended;
    this.#signal?.throwIfAborted();
    if (failure) throw failure;
    return undefined;
  }

  /** Ends the process and waits for it. */
  async close(): Promise<void> {
    this.#isClosed = true;
    this.#process.kill(this.stopSignal);
    this.#process.stdout.destroy();
    await this.#ended;
  }

  #failure(code: number | null, killer: string | null): MvccLogError {
    const ending = killer ? `mvcc-log was killed by ${killer}` : `mvcc-log exited with ${code}`;
    return new (BY_EXIT_CODE[code ?? 0] ?? MvccLogError)(this.#complaints.join("\n").trim() || ending);
  }
}

/** @internal Each line that a run prints. The run begins with the first one that is asked for, and ends with the loop. */
export async function* linesOf(words: string[], options: RunOptions, stopSignal?: NodeJS.Signals): AsyncGenerator<string, void> {
  const child = new Child(words, options, stopSignal);
  try {
    for (let line; (line = await child.line()) !== undefined; ) yield line;
  } finally {
    await child.close();
  }
}

function emitWarning(message: string, level: string): void {
  if (level === "warning") process.emitWarning(message, "MvccLogWarning");
}
