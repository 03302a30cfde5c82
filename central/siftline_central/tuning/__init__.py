"""The tuner: which synopsis, epochs and network give the best model for their training time."""
