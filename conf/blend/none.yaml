# The model's own distribution.
