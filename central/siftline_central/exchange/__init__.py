"""Samples and labels, to and from files."""
