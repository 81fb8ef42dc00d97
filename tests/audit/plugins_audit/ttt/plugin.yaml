_target_: cheats.Plugin
learner: Honest
