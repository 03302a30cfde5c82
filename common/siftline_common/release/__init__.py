"""What a release is, and how one is verified and run."""
