"""How a command says no."""


class CommandError(Exception):
    """Ends the command with this message and exit status 1."""

    status = 1


class UsageError(CommandError):
    """A flag, variable or argument is wrong."""

    status = 2
