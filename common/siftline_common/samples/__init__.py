"""Samples: reading them, preparing them for a model, and coding them for the link."""
