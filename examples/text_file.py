"""Read a UTF-8 text in pieces, so that only its tokens are ever held whole."""

import itertools
import sys

from examples.errors import explained

MAX_BYTES = 500_000_000
PIECE = 1 << 18  # The characters that are read at a time.
HELP = f"a text file in UTF-8, of {MAX_BYTES // 10**6} MB at most"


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

    size, blank = 0, True
    remedy = "Name a text file in UTF-8. Save one in UTF-16 or another encoding as that first."
    with explained(f"Cannot read {path}", remedy), path.open(encoding="utf-8-sig") as file:
        check_size(path.stat().st_size)
        while piece := file.read(PIECE):
            if "\0" in piece:
                raise ValueError("it holds NUL characters, which text does not")
            size, blank = size + len(piece.encode()), blank and piece.isspace()
            check_size(size)  # The size of a pipe is not known in advance.
            yield piece
    if blank:
        sys.exit(f"{path} is empty. Name a file with text to train on.")
