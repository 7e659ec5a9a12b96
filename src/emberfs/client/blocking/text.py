"""An open text file."""

import io
from typing import Any

from emberfs.client.blocking.file import File


class TextFile(io.TextIOWrapper):
    """From `Client.open`. `buffer` is the binary file beneath."""

    buffer: File

    def __init__(
        self,
        file: File,
        mode: str,
        encoding: str,
        errors: str | None,
        newline: str | None,
        lines: bool,
    ) -> None:
        # Written through, so that the binary file has all there is to save at exit.
        super().__init__(file, encoding, errors, newline, line_buffering=lines, write_through=True)
        self.mode = mode  # type: ignore[misc]
        self._newline = newline

    def fsync(self) -> None:
        """Makes the writes so far durable, and visible to whoever then opens the file."""
        self.buffer.fsync()

    def flock(self, operation: int, *, timeout: float | None = None) -> None:
        """As the binary file's. Seek afterwards, which drops text that was decoded before."""
        self.buffer.flock(operation, timeout=timeout)

    def __reduce__(self) -> tuple[Any, ...]:
        options = self.mode, self.encoding, self.errors, self._newline, self.line_buffering
        return TextFile, (self.buffer, *options), self.tell()

    def __setstate__(self, position: int) -> None:
        self.seek(position)

    def __del__(self) -> None:
        """Leaves the closing to the binary file, which knows on which threads it may wait."""
