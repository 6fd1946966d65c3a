"""A trained run, applied to images in memory."""
