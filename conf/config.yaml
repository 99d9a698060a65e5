# The main config. Keys and defaults come from the schema: see docs/config.md, or run with --cfg job.
# A conf/config.yaml in your working folder takes this file's place, and sets your own defaults.
defaults:
  - pipeline_base
  - _self_
