"""Weight files, and putting them into models."""
