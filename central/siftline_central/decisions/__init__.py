"""What the coordinator decides by measuring."""
