"""Render HTML reports."""
