"""The reward server. It needs the `serve` extra."""

from reward_lens.integrations.server.app import create_app, required_token, serve
from reward_lens.integrations.server.batcher import Limits

__all__ = ["Limits", "create_app", "required_token", "serve"]
