"""`gpt2run deploy`: from a model to a checked service on Cloud Run."""
