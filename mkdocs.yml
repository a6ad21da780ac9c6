site_name: optim_rules
theme: readthedocs
nav:
  - index.md
  - Training:
      - jit.md
      - trainer.md
      - tables.md
      - models.md
      - saving.md
      - choosing.md
      - devices.md
      - recommender.md
      - minilm.md
      - sparse.md
  - Porting:
      - porting.md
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
