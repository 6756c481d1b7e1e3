site_name: specdec
site_description: Speculative decoding for large language models in JAX
use_directory_urls: false # The built site then also opens from a folder.
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: source/
watch: [README.md, colabs, experiments, specdec]

# The hook adds the README as index.md, the notebooks, experiments/README.md and the API reference.
hooks: [docs/site_hooks.py]

nav:
  - Overview: index.md
  - Tasks:
      - generating.md
      - serving.md
      - training.md
      - rollouts.md
      - plugins.md
      - learned-drafter.md
  - Methods:
      - methods.md
      - memory.md
      - heads.md
      - early-exit.md
  - Measuring:
      - benchmarking.md
      - results.md
      - experiments.md
  - Reference:
      - models.md
      - devices.md
      - prompt-files.md
      - startup.md
      - flags.md
  - Development:
      - architecture.md
      - compatibility.md

validation:
  nav:
    omitted_files: warn
  links:
    absolute_links: warn
    anchors: warn
    unrecognized_links: warn

theme:
  name: material
  font: false # Readers' browsers fetch nothing from other hosts.
  features: [content.code.copy, navigation.footer, search.highlight]

extra_css: [site.css]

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
            allow_inspection: false # The source is read and never imported.
            docstring_options:
              warn_missing_types: false
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
