"""The measurements and references behind `Result.unfamiliar` and `DriftMonitor`."""
