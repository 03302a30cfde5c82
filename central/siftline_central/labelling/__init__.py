"""Labelling at the centre: by people on the Labelling page, and by a teacher model."""
