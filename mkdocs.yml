site_name: optx
site_description: Optimizer transforms for JAX that skip any step with an inf or a NaN.
strict: true
theme:
  name: material
  font: false
  features: [content.code.copy]
nav:
  - Start: index.md
  - The whole step: step.md
  - Guide: guide.md
  - Choosing an optimizer: optimizers.md
  - Precision and memory: precision.md
  - When a run goes wrong: trouble.md
  - When the loss does not fall: checkup.md
  - Recipes: recipes.md
  - Several devices: devices.md
  - A slow link: compression.md
  - Other libraries: interop.md
  - Benchmarks: benchmarks.md
  - Architecture: architecture.md
  - API: api.md
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            separate_signature: true
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false
              returns_multiple_items: false
markdown_extensions:
  - admonition
  - pymdownx.superfences
  - pymdownx.arithmatex: { generic: true }
extra_javascript:
  - https://cdnjs.cloudflare.com/ajax/libs/mathjax/3.2.2/es5/tex-mml-chtml.js
