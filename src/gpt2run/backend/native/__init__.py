"""int8 on a CPU: GPT-2's layers as custom ops."""
