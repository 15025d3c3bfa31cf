"""Checking a URL or a path that names where keys are kept."""

import re


def refuse_stray_characters(text: str, refusal: str) -> None:
    """Refuse what a settings file or a shell has added unseen, as it would name another place."""
    if found := re.search(r"[\x00-\x1f\x7f-\x9f]|\A\s|\s\Z", text):
        raise ValueError(f"{refusal}. It has a control character, or a space at one end: {found[0]!r}.")
