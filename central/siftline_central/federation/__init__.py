"""Private sites: calling for their updates, and making one release of them and the samples."""
