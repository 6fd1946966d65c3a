"""The IoU branch, and what uses it at test time."""
