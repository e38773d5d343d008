"""The failures that reach users as a message, not as a traceback."""


class InputError(Exception):
    """A mistake in what the user gave us. The message names the place, the cause and the remedy."""


class RunError(Exception):
    """Valid input, but the run could not go on: a diverged loss, a full disk, a lost device."""
