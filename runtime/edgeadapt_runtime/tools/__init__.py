"""The functions behind the `bench`, `build`, `check` and `drift` commands."""
