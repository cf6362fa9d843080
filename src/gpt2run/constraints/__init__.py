"""Patterns, bans and copy limits, applied token by token in the runner."""
