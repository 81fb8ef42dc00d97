# @package _global_
# The control: no technique.
