site_name: optim_rules
theme: readthedocs
nav:
  - index.md
  - Training:
      - jit.md
      - tables.md
      - saving.md
      - devices.md
      - recommender.md
      - trainer.md
  - Porting:
      - porting.md
      - sparse.md
      - pytorch.md
      - checkpoints.md
  - Reference:
      - numerics.md
      - performance.md
      - api.md
      - architecture.md
not_in_nav: results/*
validation:
  anchors: warn
