site_name: optim_rules
theme: readthedocs
nav:
  - index.md
  - trainer.md
  - minilm.md
  - recommender.md
  - devices.md
  - choosing.md
  - porting.md
  - pytorch.md
  - checkpoints.md
  - sparse.md
  - performance.md
  - api.md
  - architecture.md
not_in_nav: results/*
validation:
  anchors: warn
