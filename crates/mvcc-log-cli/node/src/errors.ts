/** Any failure. The message has the file, the cause and the next step. */
export class MvccLogError extends Error {
  override name = this.constructor.name;
}

/** An option is wrong, or the API is used in a way that would lose changes. */
export class UsageError extends MvccLogError {}

/** The input is damaged, or a log and a database do not belong together. */
export class CorruptError extends MvccLogError {}

/** A key is missing or wrong. */
export class EncryptionKeyError extends MvccLogError {}

/** The position is not in this source's history: changes were missed, or it is another database. */
export class GapError extends MvccLogError {}

export const BY_EXIT_CODE: Partial<Record<number, typeof MvccLogError>> = {
  2: UsageError,
  3: CorruptError,
  4: EncryptionKeyError,
  5: GapError,
};
