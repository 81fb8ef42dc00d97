_target_: pgolf.model.heads.Untied
