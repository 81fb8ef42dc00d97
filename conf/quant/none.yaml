# Stop at the float model.
