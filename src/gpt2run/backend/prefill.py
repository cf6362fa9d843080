"""The most prompt tokens that a step takes. The server and the planner both ask here."""


def prefill_chunk(gpu: bool = False) -> int:
    """The scheduler takes fewer while a stream waits. More would be no faster on a CPU."""
    return 128 if gpu else 64
