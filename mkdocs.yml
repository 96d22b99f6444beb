site_name: keras_xformer
strict: true
theme:
  name: readthedocs
  highlightjs: false  # It would come from another server.
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - tutorial.md
  - Tasks:
      - models.md
      - translation.md
      - tagging.md
      - classification.md
      - generation.md
      - search.md
      - retrieval.md
  - How to:
      - own-networks.md
      - pretrained.md
      - training.md
      - exporting.md
      - serving.md
      - runtimes.md
      - javascript.md
      - attention.md
      - troubleshooting.md
  - Reference:
      - layers.md
      - command-line.md
      - files.md
      - api.md
      - benchmarks.md
      - architecture.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            inherited_members: true
            filters: ["!^_"]
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false
