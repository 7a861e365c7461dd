"""Keeping API keys and other secrets out of everything that is stored, shown or sent to a model."""

import os
import re

HIDDEN = "<hidden>"
SECRET_NAME = re.compile(
    r"^(key|token)$|(api|access|auth|bearer|private|secret|hf)[_-]?(keys?|token)$|key_id$|secret|password|authorization",
    re.IGNORECASE,
)
_SHORTEST_KEY = 8  # A shorter value, such as EMPTY, is a placeholder that ordinary text may hold too.
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/@\s]+(?=@)")
_URL_KEY = re.compile(r"([?&][\w-]*(?:key|token|secret|sig|code)=)[^&\s]+", re.IGNORECASE)


def redact_secrets(text: str) -> str:
    """Return `text` with the value of every environment variable that is named like a secret hidden."""
    for name in os.environ:
        if SECRET_NAME.search(name) and len(value := os.environ[name].strip()) >= _SHORTEST_KEY:
            text = text.replace(value, HIDDEN)
    return text


def redact_url(url: str) -> str:
    """Return `url` with its credentials and any query parameter that looks like a key hidden."""
    return _URL_KEY.sub(rf"\1{HIDDEN}", _URL_CREDENTIALS.sub(HIDDEN, url))
