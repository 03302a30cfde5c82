"""From stored samples to a checked release."""
