"""One training loop, and what it steps: Muon, Adam, the schedule, the average."""
