# `mkdocs serve` shows the manual. The README's table lists the same pages in the same order.
site_name: recjax
strict: true
site_dir: build/manual
hooks: [scripts/mkdocs_hooks.py]
theme: { name: mkdocs, color_mode: auto, navigation_depth: 3 }
validation: { omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn }

nav:
  - Home: index.md
  - Start:
      - Tutorial: tutorial.md
      - A first config: init.md
      - Configs: configs.md
      - Glossary: glossary.md
  - Guides:
      - Choosing a model: models.md
      - Retrieval and sequences: retrieval.md
      - Your own model or task: tasks.md
      - Your own loop: concepts.md
      - Training day by day: daily.md
      - From a laptop to a TPU pod: scaling.md
  - Data:
      - Columns and preprocessing: data.md
      - Files: files.md
      - Disks and buckets: storage.md
  - Training:
      - Evaluating: evaluating.md
      - Tuning and comparing: tuning.md
      - Checkpoints: checkpoints.md
  - Scale:
      - Sharding: sharding.md
      - Hash tables and offload: hash_and_offload.md
      - Hardware: hardware.md
      - Doctor: doctor.md
      - Launching: launching.md
  - Serving:
      - Exports and the predictor: serving.md
      - The server: server.md
  - Other systems:
      - Porting: porting.md
      - Weights: weights.md
  - Reference:
      - Commands: reference/commands.md
      - Config keys: reference/config.md
      - Python API: reference/api.md
      - Errors: errors.md
      - Performance: performance.md
  - Project:
      - Architecture: architecture.md
      - Contributing: contributing.md
