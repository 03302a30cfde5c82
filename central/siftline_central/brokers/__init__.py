"""Brokers that the coordinator runs itself."""
