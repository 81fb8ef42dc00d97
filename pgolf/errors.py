"""The one exception that the command line reports without a traceback."""


class UserError(Exception):
    """A mistake in settings or files. The message names the cause and, where it can, the fix."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)
