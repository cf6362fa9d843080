"""Log lines: JSON with Cloud Logging's fields on a platform, plain text on a terminal."""

import json
import logging
import os
import sys
from datetime import UTC, datetime

from gpt2run.host.machine import on_a_platform


class JsonFormatter(logging.Formatter):
    """One object a line. `extra={"fields": {...}}` adds to it."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "severity": record.levelname,
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "message": super().format(record),
        }
        return json.dumps(entry | getattr(record, "fields", {}))


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        return f"{self.formatTime(record, '%H:%M:%S')} {level}{super().format(record)}"


class _StandardError(logging.Handler):
    """Looks up sys.stderr for each line, since a progress bar replaces it while it is drawn."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(self.format(record) + "\n")
            sys.stderr.flush()
        except (OSError, ValueError):
            pass


def configure_logging(log_format: str = "auto") -> None:
    as_json = log_format == "json" or (log_format == "auto" and on_a_platform())
    handler = _StandardError()
    handler.setFormatter(JsonFormatter() if as_json else TextFormatter())
    for name, level in (("gpt2run", logging.INFO), ("gunicorn.error", logging.WARNING)):
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.setLevel(level)
        logger.propagate = False


def quieten_tensorflow() -> None:
    """Call this before its libraries load."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # oneDNN prints a notice that no level hides, and keeps a plan for every shape that it has seen.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
