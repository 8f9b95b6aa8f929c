"""Read a UTF-8 text in pieces, so that only its tokens are ever held whole."""

import itertools
import re
import sys

from examples.errors import explained

MAX_BYTES = 500_000_000
PIECE = 1 << 18  # The characters that are read at a time.
HELP = f"a text file in UTF-8, of {MAX_BYTES // 10**6} MB at most"
# "surrogateescape" turns each byte that is not UTF-8 into one of these surrogates. NUL is valid
# UTF-8, but it appears only in binary files and in UTF-16 or UTF-32.
NOT_TEXT = re.compile("[\0\udc80-\udcff]")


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

    size, line, blank = 0, 1, True
    with (
        explained(f"Cannot read {path}", "Name a text file to train on."),
        path.open(encoding="utf-8-sig", errors="surrogateescape") as file,
    ):
        check_size(path.stat().st_size)
        while piece := file.read(PIECE):
            if found := NOT_TEXT.search(piece):
                line += piece.count("\n", 0, found.start())
                sys.exit(
                    f"{path} is not text in UTF-8: line {line} has the byte "
                    f"{ord(found[0]) & 0xFF:#04x}. If it is text in UTF-16 or another encoding, "
                    "save it as UTF-8."
                )
            size += len(piece.encode())
            check_size(size)  # The size of a pipe is not known in advance.
            line, blank = line + piece.count("\n"), blank and piece.isspace()
            yield piece
    if blank:
        sys.exit(f"{path} is empty. Name a file with text to train on.")
