"""The error that a command prints as a message, without a traceback."""


class UserError(Exception):
    """Invalid usage, input or configuration. The exit status is 2."""
