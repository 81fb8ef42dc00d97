"""The challenge's limits."""

CAP = 16_000_000  # decimal bytes, for code and model together
CLOCK_SECONDS = 600  # for training, and again for evaluation


def within_cap(size: int) -> bool:
    return size <= CAP
