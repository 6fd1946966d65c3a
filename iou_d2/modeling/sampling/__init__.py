"""Which boxes a head trains on, and their losses."""
