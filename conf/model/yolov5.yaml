# Untrained YOLOv5s: 640x640, with the decoded output and the three raw heads.
generator: yolov5
workspace: 3000MiB
preprocess:
  resize: letterbox
