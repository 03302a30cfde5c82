"""A site's inputs and outputs. `feed` defines a source, and `runner` keeps any number going."""
