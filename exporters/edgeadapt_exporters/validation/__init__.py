"""Check exported models, and compute the reference data for the runtime's own checks."""
