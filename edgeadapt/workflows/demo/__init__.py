"""The `demo` command: train, adapt, export and evaluate on generated images."""
