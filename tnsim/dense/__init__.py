"""State vectors: small systems, and the cross-check for the other kinds of state."""
