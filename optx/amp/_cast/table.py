"""A table of source lines, which shows in a terminal and in a notebook."""

import html
from collections.abc import Iterable, Iterator

from optx._base.trees import printable

Cells = tuple[str, ...]


class Table:
    """The base class of the tables that `describe` and `ranges` return.

    Each subclass gives the header, the cells of each row, and a summary to put below them. The
    first cell of a row is its source line.
    """

    _header: Cells

    def _cells(self) -> Iterable[Cells]:
        raise NotImplementedError

    def _summary(self) -> str:
        raise NotImplementedError

    def _shown(self) -> Iterator[Cells]:
        """The rows as they are printed, where a repeated source line is left blank."""
        previous = None
        for source, *rest in self._cells():
            yield "" if source == previous else printable(source), *rest
            previous = source

    def __repr__(self) -> str:
        table = [self._header, *self._shown()]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        return "\n".join([*lines, "", self._summary()])

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Cells) -> str:
            start = f'<{tag} style="text-align: left">'
            return "<tr>" + "".join(f"{start}{html.escape(c)}</{tag}>" for c in cells) + "</tr>"

        head, body = line("th", self._header), "".join(line("td", c) for c in self._shown())
        table = f"<table><thead>{head}</thead><tbody>{body}</tbody></table>"
        return f"{table}<p>{html.escape(self._summary())}</p>"
