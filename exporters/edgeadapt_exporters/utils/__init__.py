"""File system helpers that do not depend on the bundle format."""
