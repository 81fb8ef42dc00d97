# Results stay on disk only.
