"""The error that users can mend themselves."""


class InputError(ValueError):
    """A file, setting or argument is wrong. The message names the cause."""
