# @package _global_
# launcher=parallel runs a sweep's jobs side by side on this host. Needs the joblib extra.
defaults:
  - override /hydra/launcher: joblib

hydra:
  launcher:
    n_jobs: ${parallel_jobs:}  # as many as the cores and the free memory allow
    batch_size: 1
