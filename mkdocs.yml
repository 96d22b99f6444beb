site_name: keras_xformer
strict: true
theme:
  name: readthedocs
  highlightjs: false  # It would come from another server.
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Start here:
      - Index and installing: index.md
      - tutorial.md
      - models.md
  - Tasks:
      - translation.md
      - classification.md
      - tagging.md
      - retrieval.md
      - generation.md
      - search.md
      - images.md
      - speech.md
  - Building and training:
      - layers.md
      - own-networks.md
      - pretrained.md
      - training.md
      - attention.md
  - Deploying:
      - exporting.md
      - serving.md
      - runtimes.md
      - javascript.md
  - Reference:
      - command-line.md
      - files.md
      - troubleshooting.md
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
