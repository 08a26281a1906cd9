"""Frame streams from videos, cameras and iterables, and post-processing of their results."""
