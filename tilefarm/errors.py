"""The errors that tilefarm reports to its user, without a traceback."""


class TilefarmError(Exception):
    """The work could not be done. The command line exits with status 1."""


class InputError(TilefarmError):
    """A file or an argument is at fault. The command line exits with status 2."""
