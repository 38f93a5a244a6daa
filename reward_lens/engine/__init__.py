"""Tokens to hidden states, with each distinct token computed once wherever that is exact."""

from reward_lens.engine.engine import Engine
from reward_lens.engine.execution import LOGITS
from reward_lens.engine.rows import Edit, Row

__all__ = ["LOGITS", "Edit", "Engine", "Row"]
