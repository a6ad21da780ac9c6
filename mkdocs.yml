site_name: optim_rules
theme: readthedocs
nav:
  - index.md
  - choosing.md
  - porting.md
  - sparse.md
  - performance.md
  - api.md
  - architecture.md
not_in_nav: results/*
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_root_toc_entry: true
            members_order: __all__
