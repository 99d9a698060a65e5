# @package _global_
# launcher=slurm submits a sweep's jobs as a Slurm array. Needs the submitit extra, and a working folder,
# engines_dir and timing_cache that all nodes share. Set the rest as hydra.launcher.partition=... and so on.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  launcher:
    gres: gpu:1
    cpus_per_task: 4
    mem_gb: 16
    timeout_min: 120
    array_parallelism: 16
