"""What the commands do with a trained run and files."""
