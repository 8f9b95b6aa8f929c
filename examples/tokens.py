"""Turn the pieces of a text into one compact array of tokens."""

import array
import hashlib
import itertools
import operator
import sys

import numpy as np

OVERLAP = 4096  # The characters before a piece that are tokenized again with it.
LONGEST_TOKEN = 256  # In characters. GPT-2's longest token has 66.


def from_bytes(pieces):
    """The bytes of the text in UTF-8."""
    tokens = bytearray()
    for piece in pieces:
        tokens += piece.encode()
    return np.frombuffer(tokens, np.uint8)


def from_tokenizer(pieces, tokenizer, vocabulary):
    """The tokens of the whole text, in the smallest dtype for a model with `vocabulary` tokens.

    A tokenizer needs many times the memory of its input, so it gets one piece at a time. The end
    of a piece may cut a word in two. So each piece is tokenized together with the end of the text
    before it, the context, and the tokens of the context that come out differently are replaced.
    """
    encode = lambda text: tokenizer.encode(text).ids
    dtype = np.min_scalar_type(vocabulary - 1)
    tokens, text, ids = array.array(dtype.char), "", []
    for piece in pieces:
        context, old = context_of(text, ids, encode)
        text = context + piece
        ids = encode(text)
        kept = sum(itertools.takewhile(bool, map(operator.eq, old, ids)))  # The shared prefix.
        if kept < len(old) // 2:  # Only the later half of `old` is known to match the whole text.
            refuse(context)
        if (largest := max(ids, default=0)) >= vocabulary:
            sys.exit(
                f"tokenizer.json gives the token {largest}, but the model's weights have only "
                f"{vocabulary} tokens. Use the tokenizer that the model was trained with."
            )
        tokens[len(tokens) - (len(old) - kept) :] = array.array(dtype.char, ids[kept:])
    return np.frombuffer(tokens, dtype)


def context_of(text, ids, encode):
    """An end of `text` and its tokens, of which the later half also ends the text's `ids`."""
    if len(text) <= OVERLAP:
        return text, ids
    # In a long run of one character, the tokens depend on where the context starts.
    for size in range(OVERLAP, OVERLAP + LONGEST_TOKEN):
        found = encode(text[-size:])
        later = found[len(found) // 2 :]
        if ids[len(ids) - len(later) :] == later:
            return text[-size:], found
    refuse(text)


def refuse(text):
    sys.exit(
        f"The text cannot be tokenized in pieces near {text[-40:]!r}, where a token depends on "
        "thousands of characters. Shorten that passage, or break it into words."
    )


def digest(tokens):
    """The SHA-256 of the tokens as int32, which does not depend on how they are stored."""
    sha, block = hashlib.sha256(), 1 << 18
    for start in range(0, len(tokens), block):
        sha.update(tokens[start : start + block].astype(np.int32))
    return sha.hexdigest()
