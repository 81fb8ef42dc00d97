"""What pgolf stores and opens: checkpoints, artifacts and their encodings, published weights."""
