"""Failures that are expected, each with a message meant for the person who meets it."""


class SetupError(Exception):
    """A flag, file or model cannot be used. The message names the cause and, where there is one, the remedy."""


class RequestError(Exception):
    """A request ends without a whole reply. `param` names the field at fault, as a chat request spells it."""

    status = 500

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.message, self.param, self.code = message, param, code


class InvalidRequest(RequestError):
    status = 400


class NotFound(RequestError):
    status = 404


class Conflict(RequestError):
    status = 409


class Overloaded(RequestError):
    status = 429


class Unavailable(RequestError):
    status = 503


def invalid(param: str, problem: str) -> InvalidRequest:
    """The message repeats the field's name, as many clients show nothing else."""
    return InvalidRequest(f"{param}: {problem}", param=param)
