"""Readers of the checkpoints that training tools save."""
