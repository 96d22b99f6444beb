"""What the server's flags set, and the limits that are fixed."""

from contextvars import ContextVar
from typing import NamedTuple

MAX_CHARACTERS = 500_000  # In one text.
MAX_SEQUENCES = 16  # Beams or samples for one input.
MAX_CHOICES = 128  # In one completion request: prompts times `n`.
MAX_STOPS, MAX_STOP_CHARACTERS = 16, 256
MAX_MESSAGES = 2048

# A client has so long to send its body, and may leave a reply unread for so long.
PATIENCE_SECONDS = 60

# Which of the API keys the request under way has sent, by its place in `Settings.api_key`.
CLIENT = ContextVar("client", default=0)


class Settings(NamedTuple):
    """Each is the flag of the same name."""

    api_key: tuple[str, ...] = ()
    allow_origin: tuple[str, ...] = ()
    batch_size: int = 32
    cache_mb: int = 512
    max_body_mb: int = 4
    max_upload_mb: int = 40
    max_inputs: int = 2048
    max_tokens: int = 8192
    max_queue: int = 256
