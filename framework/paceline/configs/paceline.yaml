# The root of every config. A user's own file starts with `defaults: [paceline, _self_]`.
defaults:
  - paceline_keys   # The dataclasses' defaults
  - sync: average
  # Paceline owns the run folder and the logs. Hydra would make them once on each rank.
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

hydra:
  run:
    dir: .
  output_subdir: null
  callbacks:
    paceline:
      _target_: paceline.hydra.entry.SweepGuard
