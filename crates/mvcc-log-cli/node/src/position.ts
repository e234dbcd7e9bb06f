/** The file in which a consumer keeps its place. */

import { randomBytes } from "node:crypto";
import { createReadStream, existsSync } from "node:fs";
import { rename, rm, writeFile } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { text } from "node:stream/consumers";

import { UsageError } from "./errors.js";

/** Room for a position that names some 9,000 hidden columns, and as much as one argument can hold. */
const MAX_LENGTH = 120_000;

/** Undefined if there is no file yet. One without a position is an error, since starting over would hide the loss. */
export async function loadPosition(path: string): Promise<string | undefined> {
  let position;
  try {
    position = (await text(createReadStream(path, { end: MAX_LENGTH }))).trim();
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code !== "ENOENT") throw error;
    if (!existsSync(dirname(path))) throw new UsageError(`${path}: the position file's folder does not exist`);
    return undefined;
  }
  if (!/^\d+-[0-9A-Za-z-]+$/.test(position)) throw new UsageError(`${path}: this is not a position in UTF-8; remove the file to start over`);
  return position;
}

/** After a crash the file has this position or an earlier one, and either gives every later transaction. */
export async function savePosition(path: string, position: string): Promise<void> {
  const temporary = join(dirname(path), `.${basename(path)}.${randomBytes(6).toString("hex")}`);
  try {
    await writeFile(temporary, `${position}\n`, { flag: "wx", flush: true });
    await rename(temporary, path);
  } catch (error) {
    await rm(temporary, { force: true });
    throw error;
  }
}
