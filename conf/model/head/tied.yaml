_target_: pgolf.model.heads.Tied
