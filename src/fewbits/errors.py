"""The exceptions that mean a user's mistake. Any other, but for an OSError, is a bug of ours."""


class UserError(Exception):
    """Its message names the cause and the remedy, and the command line prints it as one line."""


class InputError(UserError, ValueError):
    """An argument, an option or a file has a value that fewbits cannot use."""


class InputTypeError(UserError, TypeError):
    """An argument has the wrong type."""
