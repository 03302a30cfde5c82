"""Learning apart and averaging: what a private site and the coordinator both do."""
