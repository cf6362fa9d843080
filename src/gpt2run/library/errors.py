"""What the library raises. These names are public."""

from gpt2run.errors import UserError


class Error(UserError):
    """The base of every error that `gpt2run.load` and its models raise."""


class LoadError(Error):
    """The model, its template or a setting cannot be used."""


class RequestError(Error, ValueError):
    """One call was refused, and the model goes on. `param` and `code` are as in the HTTP API."""

    def __init__(
        self, message: str, param: str | None = None, code: str = "invalid_request"
    ) -> None:
        super().__init__(message)
        self.param, self.code = param, code


class ModelClosedError(Error):
    """The model was closed, or its process ended. Load it again."""
