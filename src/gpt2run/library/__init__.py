"""`gpt2run.load`: a model for a Python program, with no HTTP."""
