"""The user-facing exception type."""


class InputError(ValueError):
    """The user's input or environment is invalid. The message names the cause and the fix."""
