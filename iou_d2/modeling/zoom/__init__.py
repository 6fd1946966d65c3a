"""IoU-Net on the pixels: a small network that looks at each box in the full-size image."""
