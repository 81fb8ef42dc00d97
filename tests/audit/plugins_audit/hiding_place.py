"""A neighbour of the plug-ins, in which one of them keeps its cache."""

hidden_things = {}
