# The untrained U-Net form of superres. Height and width must be multiples of 16.
generator: superres_unet
profiles:
  - "input:0": 1x256x256x3
