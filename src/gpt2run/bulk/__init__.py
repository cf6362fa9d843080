"""Writes many items to a file, for `gpt2run generate --count`."""
