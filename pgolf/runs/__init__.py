"""The run folder: its files, its typed results, its lock, and the logger that mirrors it."""
