"""What stands for many samples in little memory: histograms, reservoirs and projected points."""
