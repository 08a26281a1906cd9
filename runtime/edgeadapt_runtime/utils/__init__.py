"""Helpers that depend on nothing in the runtime but its exception types."""
