"""From a folder or a hub name to the right adapter, or to a refusal with the cause. Start at `load.py`."""
