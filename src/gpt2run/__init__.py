"""Put a GPT-2 model behind a URL."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flask import Flask

__version__ = "0.1.0"
__all__ = ["__version__", "create_app"]


def create_app() -> "Flask":
    """The WSGI application, set up from the `GPT2RUN_*` variables.

    Run it under gunicorn with the hooks in `gpt2run.server.gunicorn_conf`, which load the model.
    """
    from gpt2run.errors import exit_on_user_error
    from gpt2run.settings import load_settings, log_access
    from gpt2run.web.app import build_app

    with exit_on_user_error():
        settings = load_settings()
        log_access(settings)
        return build_app(settings)
