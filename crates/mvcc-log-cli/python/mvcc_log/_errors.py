"""One error type for each exit code of the command."""


class Error(Exception):
    """Any failure. The message has the file, the cause and the next step."""


class UsageError(Error):
    """An option is wrong, or the API is used in a way that would lose changes."""


class CorruptError(Error):
    """The input is damaged, or a log and a database do not belong together."""


class EncryptionKeyError(Error):
    """A key is missing or wrong."""


class GapError(Error):
    """The position is not in this source's history: changes were missed, or it is another database."""


BY_EXIT_CODE: dict[int, type[Error]] = {2: UsageError, 3: CorruptError, 4: EncryptionKeyError, 5: GapError}
