"""Results: the run folder, the closing table, and their mirror in W&B."""
