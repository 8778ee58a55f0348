"""The exception for anything that a user can put right."""


class InputError(ValueError):
    """Bad input. The message names the place and the cause, and the command line prints it as it is."""
