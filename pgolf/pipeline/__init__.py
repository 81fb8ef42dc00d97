"""A job's stages in order, and what wraps them: claiming a folder, resuming, sharing between arms."""
