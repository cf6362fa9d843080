"""Put a small language model behind a URL."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flask import Flask

    from gpt2run.library.errors import Error, LoadError, ModelClosedError, RequestError
    from gpt2run.library.model import Model, load
    from gpt2run.library.reply import Reply

__version__ = "0.3.0"
__all__ = [
    "Error",
    "LoadError",
    "Model",
    "ModelClosedError",
    "Reply",
    "RequestError",
    "__version__",
    "create_app",
    "load",
]

# Every process imports this package, so the library is imported only when it is used.
_LIBRARY_MODULES = {
    "Error": "errors",
    "LoadError": "errors",
    "ModelClosedError": "errors",
    "RequestError": "errors",
    "Model": "model",
    "load": "model",
    "Reply": "reply",
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in _LIBRARY_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"gpt2run.library.{_LIBRARY_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


def create_app() -> "Flask":
    """The WSGI application, set up from the `GPT2RUN_*` variables.

    Run it under gunicorn with the hooks in `gpt2run.server.gunicorn_conf`, which load the model.
    """
    from gpt2run.errors import exit_on_user_error
    from gpt2run.settings import load_settings, log_access
    from gpt2run.web.app import build_app

    with exit_on_user_error():
        settings = load_settings().for_serving()
        log_access(settings)
        return build_app(settings)
