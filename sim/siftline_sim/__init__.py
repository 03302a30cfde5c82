"""The fleet simulator: the real cores, on a virtual clock or in real processes."""
