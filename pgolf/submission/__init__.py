"""From finished runs to the challenge's record folder."""
