"""What `iou-d2 audit` trains for each fold: the default recipe, with more of its time for zoom."""

from .auto import data, dataloader, lr_multiplier, model, optimizer, train

model.zoom.lessons.boxes_per_image = 12
train.update(epochs=None, max_iter=700, report=False)
