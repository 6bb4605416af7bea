site_name: torchext
site_dir: build/docs
strict: true
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
            docstring_options:
              warnings: false  # one line may describe several arguments
nav:
  - index.md
  - Models: [backend.md, drop-in.md, integrations.md, quantized.md]
  - Attention: [attention.md, mods.md, training.md, packed.md, serving.md]
  - GEMMs: [experts.md, mx.md, integer.md]
  - Reference: [api.md, support.md, blackwell.md, performance.md]
  - Contributing: [development.md, attention-kernel.md, simulator.md]
