# Untrained 4x super-resolution, NHWC, with dynamic batch, height and width.
generator: superres
profiles:
  - "input:0": 1x256x256x3
