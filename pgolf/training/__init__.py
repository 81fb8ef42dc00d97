"""One training loop, and what it steps: the objective, optimizers, schedules and the average."""
