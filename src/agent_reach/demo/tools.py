"""The demo's own tool. It runs in a sandbox, with no network and no sight of the host's files."""


def word_count(text: str) -> int:
    return len(text.split())
