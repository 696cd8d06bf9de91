"""The one exception that is the user's to fix."""


class UserError(ValueError):
    """Bad input. The message is one line that says what is wrong, where, and how to fix it."""


class MissingBaseError(UserError):
    """A pretrained base is not on disk, and could not be downloaded."""
