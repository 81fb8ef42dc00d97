"""The challenge's rules, checked by experiment on the real scoring path. `run` has the order of the work."""
