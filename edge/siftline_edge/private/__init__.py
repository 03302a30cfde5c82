"""A private site: it keeps its samples, trains on them itself, and sends only updates."""
