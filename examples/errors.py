"""Turn the failure of a library call into a message for the user."""

import contextlib
import sys
import textwrap


@contextlib.contextmanager
def explained(problem, remedy):
    """Exit with the problem, its first cause and the remedy, if the block raises an exception."""
    try:
        yield
    except Exception as error:  # Orbax and tokenizers raise the base class itself.
        while error.__cause__:
            error = error.__cause__
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        sys.exit(f"{problem}: {textwrap.shorten(cause, 600).rstrip('.')}. {remedy}")
