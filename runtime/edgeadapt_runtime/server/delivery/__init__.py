"""Deliver events to an MQTT broker and to a webhook, at least once."""
