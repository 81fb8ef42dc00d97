# The control: no technique.
