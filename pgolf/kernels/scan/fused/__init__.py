"""The `triton` back end: the whole scan in six kernels. docs/kernels.md tells how they fit together."""
