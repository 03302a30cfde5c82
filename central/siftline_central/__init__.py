"""The coordinator: it stores samples, retrains, and sends releases back."""
