"""What every stage stands on: ranks, the device, signals, files and progress."""
