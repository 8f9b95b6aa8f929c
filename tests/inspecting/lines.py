"""Find the line that a diagnosis should name."""

import inspect
import re


def line(code, text):
    """As "file:line", the one line of a function, a class or a module that holds `text`."""
    lines, first = inspect.getsourcelines(inspect.unwrap(code))
    is_check = lambda source: re.search(r"\bline\(", source)
    (offset,) = (i for i, source in enumerate(lines) if text in source and not is_check(source))
    return f"{inspect.getsourcefile(inspect.unwrap(code))}:{max(first, 1) + offset}"
