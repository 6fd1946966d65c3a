"""The ROI heads of an R-CNN."""
