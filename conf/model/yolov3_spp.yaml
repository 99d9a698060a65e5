# Untrained YOLOv3-SPP for one class. One engine has a profile for single frames and one for batches.
generator: yolov3_spp
profiles:
  - images: 1x3x416x416
  - images: {min: 2x3x416x416, opt: 5x3x416x416, max: 8x3x416x416}
preprocess:
  resize: letterbox
