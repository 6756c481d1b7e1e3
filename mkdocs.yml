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
  - Concepts:
      - glossary.md
      - round.md
      - methods.md
  - Using specdec:
      - api.md
      - engine.md
      - flags.md
      - models.md
      - quantized.md
      - encoders.md
      - heads.md
      - serving.md
      - chat.md
      - processors.md
      - prompt-files.md
      - memory.md
      - corpus.md
      - benchmarking.md
      - devices.md
      - compiling.md
      - rollouts.md
      - training.md
      - cllm.md
      - trained-methods.md
      - early-exit.md
  - Extending specdec:
      - drafters.md
      - learned-drafter.md
      - verifiers.md
      - own-model.md
      - plugins.md
  - Results:
      - performance.md
      - startup.md
      - reproductions.md
      - experiments.md
  - Development:
      - contributing.md
      - compatibility.md
      - architecture.md
      - kernels.md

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
