"""Read a text file the same, whichever editor saved it."""

import codecs

# UTF-32 comes first, since its little-endian mark begins with UTF-16's.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path):
    """The text, with newlines for line ends. Raises a ValueError that is fit to show the user."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from None
    encoding = next((name for mark, name in MARKS.items() if data.startswith(mark)), None)
    if encoding is None and b"\0" in data:  # UTF-16 without a mark: spaces show the byte order.
        little, big = data[1::2].count(0), data[::2].count(0)
        if min(little, big) * 10 < max(little, big) and max(little, big) * 20 > len(data):
            encoding = "utf-16-le" if little > big else "utf-16-be"
    try:
        text = data.decode(encoding or "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path} is not UTF-8 or UTF-16 text: line {line} has the byte "
            f"{error.object[error.start]:#04x}. Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, so it is not plain text. Save it as UTF-8 text.")
    if not text.strip():
        raise ValueError(f"{path} is empty. Name a file with text to train on.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
