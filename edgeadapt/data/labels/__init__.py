"""Labelled data in the formats that users have. Nothing in this package imports torch."""
