# No test-time training.
