"""`serve`: camera workers, HTTP, event delivery and metrics. It needs the `server` extra."""
