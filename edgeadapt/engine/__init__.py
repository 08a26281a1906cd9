"""Shared by all methods: device, inference, training loop, optimizer, checkpoints."""
