"""Errors, by whose fault they are."""


class SiftlineError(Exception):
    """Something failed, and the message says what. A command prints it and exits 1."""


class InputError(SiftlineError, ValueError):
    """The user's file, option or argument is at fault. A command prints it and exits 2."""


class ProtocolError(SiftlineError):
    """A message from the network is damaged, forged or of another version."""


class ReleaseError(SiftlineError):
    """A model failed verification, and must not serve."""
