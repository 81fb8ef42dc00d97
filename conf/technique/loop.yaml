# @package _global_
# The second layer runs three times, in place of any loop that the model has. The control of loop_untied.
model:
  loop: [1, 1]
