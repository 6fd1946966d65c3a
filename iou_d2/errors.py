"""Errors that are the user's to fix."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """Bad input or settings. The commands print the message without a traceback."""


def listing(items: Iterable[object], limit: int = 20) -> str:
    """One indented line an item, up to `limit`, to follow a colon."""
    lines = [f"\n  {item}" for item in items]
    more = f"\n  ... and {len(lines) - limit} more" if len(lines) > limit else ""
    return "".join(lines[:limit]) + more


def nearest(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the closest choice, or nothing."""
    return "".join(
        f" Did you mean {choice}?" for choice in get_close_matches(word, list(choices), 1, 0.5)
    )
