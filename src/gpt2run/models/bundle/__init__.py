"""gpt2run's own format: a checked, converted model that is ready to be mapped."""
