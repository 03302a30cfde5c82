"""Networks, their training loop and its settings; and in `linear`, learners that need no torch."""
