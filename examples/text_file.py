"""Read a text in pieces, so that only its tokens are ever held whole."""

import io
import itertools
import sys

import webencodings

from examples.errors import explained

MAX_BYTES = 500_000_000
PIECE = 1 << 18  # The bytes that are read at a time.
ENCODINGS = "UTF-8, or in UTF-16 with a byte-order mark"
HELP = f"a text file of {MAX_BYTES // 10**6} MB at most, in {ENCODINGS}"


def read_pieces(path):
    """An iterator over the text, with newlines for line ends and no byte-order mark.

    The first piece is read now, so that most wrong files are refused before any slow work.
    """
    pieces = checked_pieces(path)
    return itertools.chain([next(pieces)], pieces)


def checked_pieces(path):
    def check_size(size):
        if size > MAX_BYTES:
            sys.exit(
                f"{path} is larger than the limit of {MAX_BYTES:,} bytes. Train on a part of it."
            )

    def blocks(file):
        nonlocal size
        while block := file.read(PIECE):
            size += len(block)
            check_size(size)  # The size of a pipe is not known in advance.
            yield block

    size, blank = 0, True
    remedy = f"Name a text file in {ENCODINGS}."
    with explained(f"Cannot read {path}", remedy), path.open("rb") as file:
        check_size(path.stat().st_size)
        try:
            decoded, _ = webencodings.iter_decode(blocks(file), "utf-8", errors="strict")
            for piece in with_newlines(decoded):
                if "\0" in piece:
                    raise ValueError("it holds NUL characters, which text does not")
                blank = blank and piece.isspace()
                yield piece
        except UnicodeDecodeError as error:
            # The error counts from the start of the bytes that it holds, which were read last.
            offset, byte = size - len(error.object) + error.start, error.object[error.start]
            fault = f"0x{byte:02x} at offset {offset:,} is not valid {error.encoding.upper()}"
            raise ValueError(f"the byte {fault}") from None
    if blank:
        sys.exit(f"{path} is empty. Name a file with text to train on.")


def with_newlines(pieces):
    """The pieces with a newline for each line end, even for one that is cut in two."""
    lines = io.IncrementalNewlineDecoder(None, translate=True)
    yield from filter(None, map(lines.decode, pieces))
    if last := lines.decode("", final=True):
        yield last
