# @package _global_
# experiment=builtin sweeps every built-in model, with and without fp16.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: yolov5,yolov3_spp,superres,superres_unet,dual_input,segmentation
      precision: tf32,fp16
