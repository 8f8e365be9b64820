"""The errors that tilefarm reports to its user, without a traceback, and their wording."""

import difflib
from collections.abc import Iterable


class TilefarmError(Exception):
    """The work could not be done. The command line exits with status 1."""


class InputError(TilefarmError):
    """A file or an argument is at fault. The command line exits with status 2."""


def suggest(word: object, known: Iterable[str]) -> str:
    """A sentence that names the known word nearest to a wrong one, or else lists them all."""
    options = {option.lower(): option for option in known}
    if near := difflib.get_close_matches(str(word).lower(), options, n=1, cutoff=0.5):
        return f"Did you mean {options[near[0]]!r}?"
    return f"The choices are: {', '.join(options.values()) or 'none'}."


def unreadable(path: object, error: Exception) -> InputError:
    """The error to raise for a file that cannot be read."""
    return InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}")
