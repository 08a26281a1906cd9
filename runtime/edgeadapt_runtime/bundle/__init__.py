"""The bundle format, as far as inference needs it. docs/bundle.md is the specification."""
