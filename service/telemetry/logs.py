"""The service's own log, as text or as one JSON object a line."""

import json
import logging
from contextvars import ContextVar
from datetime import UTC, datetime

from shoal.service.settings import LogFormat

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
"""The request that is being answered. Whatever is logged meanwhile carries it."""

requests = logging.getLogger("shoal.requests")


def configure(form: LogFormat) -> None:
    """Sends the log to stderr. Text is for a terminal, so of the requests it shows only those that fail."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if form == "json" else TextFormatter())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("shoal").setLevel(logging.INFO)
    requests.setLevel(logging.INFO if form == "json" else logging.WARNING)


class TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        request = f" [{request_id.get()}]" if request_id.get() else ""
        # A message can quote a user, who must not be able to forge a line or steer the terminal.
        message = "".join(one if one.isprintable() else repr(one)[1:-1] for one in record.message)
        return f"{self.formatTime(record)} {record.levelname} {record.name}{request}: {message}"


class JsonFormatter(logging.Formatter):
    """A record adds fields of its own with `extra={"fields": {...}}`."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "request_id": request_id.get(),
            "exception": self.formatException(record.exc_info) if record.exc_info else None,
            **getattr(record, "fields", {}),
        }
        return json.dumps({name: value for name, value in line.items() if value is not None})
