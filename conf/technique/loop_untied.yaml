# @package _global_
# Untied MLPs for a model that has no loop of its own.
defaults: [loop, untied_mlps]
