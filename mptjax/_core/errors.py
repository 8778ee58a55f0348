"""The exception for anything that a user can put right."""

import contextlib
from collections.abc import Iterator


class InputError(ValueError):
    """Bad input. The message names the place and the cause, and the command line prints it as it is."""


@contextlib.contextmanager
def about(place: object) -> Iterator[None]:
    """Put `place`, such as a file's name, in front of the message of any `InputError` from the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
