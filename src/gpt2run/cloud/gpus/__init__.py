"""Accounts for the use of GPUs, behind `gpt2run gpus`."""
