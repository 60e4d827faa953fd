"""The server's log, as text or as JSON lines, from which every known credential is removed."""

import logging
import os
from datetime import UTC, datetime

from agent_reach.model.wire import encode
from agent_reach.rules.masking import Scrubber

_FIELDS = ("audit_id", "trace_id", "tenant", "user_id", "duration_ms")


class ScrubbingFormatter(logging.Formatter):
    scrubber = Scrubber()

    def format(self, record: logging.LogRecord) -> str:
        audit_id = getattr(record, "audit_id", None)
        return self.scrubber.scrub_text(super().format(record) + (f" audit_id={audit_id}" if audit_id else ""))


class JsonFormatter(ScrubbingFormatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "exception": self.formatException(record.exc_info) if record.exc_info else None,
            **{name: getattr(record, name, None) for name in _FIELDS},
        }
        return encode(self.scrubber.scrub({name: value for name, value in line.items() if value is not None})).decode()


def log_to_stderr() -> ScrubbingFormatter:
    kind = JsonFormatter if os.environ.get("AGENT_REACH_LOG_FORMAT") == "json" else ScrubbingFormatter
    formatter, handler = kind("%(asctime)s %(levelname)s %(message)s"), logging.StreamHandler()
    handler.setFormatter(formatter)
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("agent_reach").setLevel(logging.INFO)
    return formatter
