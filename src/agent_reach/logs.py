"""The server's log, from which every known credential is removed."""

import logging

from agent_reach.rules.masking import Scrubber


class ScrubbingFormatter(logging.Formatter):
    scrubber = Scrubber()

    def format(self, record: logging.LogRecord) -> str:
        audit_id = getattr(record, "audit_id", None)
        return self.scrubber.scrub_text(super().format(record) + (f" audit_id={audit_id}" if audit_id else ""))


def log_to_stderr() -> ScrubbingFormatter:
    formatter, handler = ScrubbingFormatter("%(asctime)s %(levelname)s %(message)s"), logging.StreamHandler()
    handler.setFormatter(formatter)
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("agent_reach").setLevel(logging.INFO)
    return formatter
