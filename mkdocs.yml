site_name: tau-probe
theme:
  name: mkdocs
  highlightjs: false  # It would come from a CDN.
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_source: false
            heading_level: 3
            merge_init_into_class: true
            members_order: source
            docstring_options: {warn_missing_types: false}
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - Manual:
      - commands.md
      - python.md
      - inputs.md
      - boxes.md
      - video.md
      - backbones.md
      - detection.md
      - diagnosis.md
      - scorers.md
      - guarding.md
      - inspection.md
      - labelling.md
      - cleaning.md
      - training.md
      - serving.md
      - production.md
      - scale.md
      - formats.md
  - reference.md
  - Benchmarks:
      - benchmarks.md
      - benchmarks/detection.md
      - benchmarks/classifier.md
      - benchmarks/thresholds.md
      - benchmarks/diagnosis.md
      - benchmarks/inspection.md
      - benchmarks/boxes-and-video.md
      - benchmarks/selection.md
      - benchmarks/audit.md
      - benchmarks/review.md
      - benchmarks/training.md
      - benchmarks/speed.md
      - benchmarks/service.md
      - benchmarks/scale.md
  - development.md
