"""Reading and tokenizing a text in pieces."""

import json
import os
import random
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import pytest

from examples import gpt2_files, text_file, tokens
from tests.examples.tiny import TEXT


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_line_ends_and_a_byte_order_mark_change_nothing(encoding, newline, tmp_path, monkeypatch):
    monkeypatch.setattr(text_file, "PIECE", 7)
    text = "\U0001f600" + TEXT * 9  # In UTF-16, the first character is a pair of code units.
    (tmp_path / "text").write_bytes(("\ufeff" + text).replace("\n", newline).encode(encoding))
    assert "".join(text_file.read_pieces(tmp_path / "text")) == text


@pytest.mark.parametrize(
    ("encoding", "mark", "fault", "offset"),
    [
        ("utf-8", "", b"\xe9 and more", 1_600_003),
        ("utf-8", "\ufeff", b"\xe9 and more", 10),
        ("utf-8", "", b"\xe2\x82 and more", text_file.PIECE - 1),
        ("utf-8", "", b"\xc3", 300_000),
        ("utf-16-le", "\ufeff", b"\x00\xdca\x00", 1_600_002),
    ],
    ids=["far in", "after a mark", "across two pieces", "cut short", "UTF-16"],
)
def test_a_bad_byte_is_reported_at_its_offset_in_the_file(encoding, mark, fault, offset, tmp_path):
    (tmp_path / "text").write_bytes((mark + "a" * offset).encode(encoding)[:offset] + fault)
    with pytest.raises(SystemExit, match=f"0x{fault[0]:02x} at offset {offset:,} is not valid"):
        list(text_file.read_pieces(tmp_path / "text"))


@pytest.mark.skipif(os.name == "nt", reason="Windows has no /dev/fd")
def test_a_pipe_is_read_whole_up_to_the_limit(monkeypatch):
    def through_a_pipe(text):
        reader, writer = os.pipe()
        with open(reader, "rb"):
            with open(writer, "wb") as file:
                file.write(text.encode())
            return "".join(text_file.read_pieces(Path(f"/dev/fd/{reader}")))

    monkeypatch.setattr(text_file, "MAX_BYTES", len(TEXT.encode()))
    assert through_a_pipe(TEXT) == TEXT
    with pytest.raises(SystemExit, match="larger than the limit"):
        through_a_pipe(TEXT + "x")


SPLIT = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
MARK = {"type": "BertProcessing", "cls": ["<end>", 0], "sep": ["<end>", 0]}


@pytest.mark.parametrize(
    "settings",
    [{}, {"pre_tokenizer": SPLIT | {"add_prefix_space": True}}, {"post_processor": MARK}],
    ids=["as GPT-2", "a space before the text", "marks around the text"],
)
def test_pieces_give_the_tokens_of_the_whole_text(settings, tmp_path, monkeypatch):
    # A byte-level BPE spells each byte as one of these characters. "Ġ" is the space.
    alphabet = map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])
    merges = [["a", "a"], ["aa", "aa"], ["a", "b"], ["Ġ", "ab"], ["Ġ", "Ġ"], ["Ċ", "Ċ"], ["'", "s"]]
    vocabulary = {x: i for i, x in enumerate(["<end>", *alphabet, *map("".join, merges)])}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    whole = {
        "version": "1.0",
        "added_tokens": [{"id": 0, "content": "<end>", "special": True} | flags],
        "pre_tokenizer": SPLIT,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(whole | settings))
    tokenizer = gpt2_files.read_tokenizer(tmp_path / "tokenizer.json")
    words = ["a", "ab", " ", "\n", "'s", "<end>", "漢", "a" * 301, " " * 301]
    text = "".join(random.Random(0).choices(words, [30] * 7 + [1] * 2, k=3000))
    monkeypatch.setattr(tokens, "OVERLAP", 64)
    pieces = [text[i : i + 97] for i in range(0, len(text), 97)]
    found = tokens.from_tokenizer(pieces, tokenizer, len(vocabulary))
    assert found.tolist() == tokenizer.encode(text).ids


def test_a_tokenizer_that_cannot_work_in_pieces_is_refused():
    by_length = SimpleNamespace(encode=lambda text: SimpleNamespace(ids=[len(text) % 7] * 9))
    with pytest.raises(SystemExit, match="cannot be tokenized in pieces"):
        tokens.from_tokenizer(["a" * 5000] * 2, by_length, 7)


@pytest.mark.parametrize("size", [1, 2], ids=["bytes", "tokenizer"])
def test_memory_is_that_of_the_tokens_and_one_piece(size, project, monkeypatch):
    monkeypatch.setattr(text_file, "PIECE", 8192)
    text = "\U0001f600" + TEXT * 1000  # Held whole, this would take four bytes a character.
    Path("text.txt").write_text(text, "utf-8")
    tokenizer = gpt2_files.load("tiny").tokenizer
    tracemalloc.start()
    try:
        pieces = text_file.read_pieces(Path("text.txt"))
        if size == 1:
            found = tokens.from_bytes(pieces)
        else:
            found = tokens.from_tokenizer(pieces, tokenizer, 300)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(found) >= len(text)
    assert peak < (size + 0.5) * len(found)
