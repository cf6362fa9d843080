"""The machine that this process runs on: cores, memory, NVIDIA cards, folders and logs."""
