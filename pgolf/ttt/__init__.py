"""Test-time training: the shipped learners. `scoring.learner` says what the scorer asks of one."""
