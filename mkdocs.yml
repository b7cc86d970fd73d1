site_name: jaxfit
site_description: Robust linear models and gradient-boosted trees as pure JAX functions
# Pages are then plain files, which a browser opens with no server.
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false  # The default fonts come from the web.
  features: [content.code.copy, navigation.footer, navigation.sections]

nav:
  - index.md
  - Guide:
      - guide/predict.md
      - guide/effects.md
      - guide/panels.md
      - guide/rates.md
      - guide/boosting.md
      - guide/distributions.md
      - guide/own-loss.md
      - guide/jax.md
      - guide/large.md
      - guide/serve.md
  - performance.md
  - Reference:
      - reference/data.md
      - reference/losses.md
      - reference/automatic.md
      - reference/boosting.md
      - reference/linear.md
      - reference/descent.md
      - reference/large.md
      - reference/programs.md
      - reference/onnx.md
      - reference/limits.md
      - reference/peers.md
      - reference/troubleshooting.md
      - reference/format.md
      - reference/kernels.md
      - reference/architecture.md
  - API:
      - api/index.md
      - api/estimators.md
      - api/losses.md
      - api/tools.md

validation:
  absolute_links: warn
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/signatures.py]
            filters: ["!^_", "^__call__$"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_members_full_path: true
            show_source: false
            docstring_section_style: list
            # One entry may describe several parameters, and the types are in the annotations.
            docstring_options:
              warn_unknown_params: false
              warn_missing_types: false
              returns_multiple_items: false
              returns_named_value: false
