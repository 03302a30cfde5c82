"""Networks and their training loop. The modules here import torch."""
