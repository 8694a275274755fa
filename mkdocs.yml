site_name: fewbits
site_dir: build/site
strict: true
use_directory_urls: false  # The pages then also open from disk.

nav:
  - Overview: index.md
  - install.md
  - Tasks:
      - tasks/shrink.md
      - tasks/accuracy.md
      - tasks/ollama.md
      - tasks/vllm.md
      - tasks/mlx.md
      - tasks/publish.md
      - tasks/serve.md
      - tasks/agents.md
      - tasks/embeddings.md
      - tasks/images.md
      - tasks/qlora.md
      - tasks/qat.md
      - tasks/fp8.md
  - benchmarks.md
  - Reference:
      - choosing.md
      - commands.md
      - api.md
      - models.md
      - budgets.md
      - large-models.md
      - generation.md
      - start.md
      - serving.md
      - chat.md
      - architectures.md
      - training.md
      - gguf.md
      - gguf-like.md
      - gguf-images.md
      - checkpoints.md
      - gpu.md
      - formats.md
      - tensors.md
      - matmul.md
      - saved-format.md
  - Project:
      - Changelog: changelog.md
      - architecture.md
      - development.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

extra_css: [style.css]

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.snippets:
      check_paths: true
  - toc:
      permalink: true
      # Anchors are made as GitHub makes them, so that a link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
