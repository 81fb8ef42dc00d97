"""Results: the run folder, its mirror in W&B, and the report that compares runs."""
