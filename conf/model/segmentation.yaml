# An untrained U-Net from a 1600x832 image to a mask.
generator: segmentation
