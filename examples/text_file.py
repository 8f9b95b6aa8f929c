"""Read a text file the same, whichever editor saved it."""

import json


def read_text(path):
    """The text, with newlines for line ends. Raises a ValueError that is fit to show the user."""
    try:
        # Despite its home, this function only tells UTF-8, UTF-16 and UTF-32 apart.
        text = path.read_text(json.detect_encoding(path.read_bytes()))
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path} is not plain text in UTF-8 or UTF-16: line {line} has the byte "
            f"{error.object[error.start]:#04x}. Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise ValueError(
            f"{path} holds NUL bytes, so it is not plain text, or is UTF-16 with no byte-order "
            "mark. Save it as UTF-8 text."
        )
    if not text.strip():
        raise ValueError(f"{path} is empty. Name a file with text to train on.")
    return text
