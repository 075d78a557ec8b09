project:
  type: website
  render: ["*.md", "docs/*.md", "nbs/**/*.ipynb"]

execute:
  enabled: false

format:
  html:
    theme: cosmo
    css: styles.css
    toc: true
    toc-depth: 4
    toc-expand: true
    grid:
      body-width: 950px

website:
  title: fasttab
  page-navigation: true
  sidebar:
    style: docked
    search: true
    collapse-level: 2
    contents:
      - href: index.md
        text: Start here
      - section: Tutorials
        contents: nbs/tutorials/*.ipynb
      - section: Guide
        contents:
          - docs/data.md
          - docs/raw-tables.md
          - docs/ensembles.md
          - docs/guarantees.md
          - docs/deployment.md
          - docs/targets.md
          - docs/architectures.md
          - docs/fit-auto.md
          - docs/workflows.md
          - docs/large-tables.md
          - docs/gpu.md
          - docs/stored-models.md
          - docs/from-fastai.md
          - docs/from-pytorch-tabular.md
          - docs/benchmarks.md
      - section: API
        contents:
          - nbs/learner.ipynb
          - section: Columns
            contents: nbs/columns/*.ipynb
          - section: Targets
            contents: nbs/targets/*.ipynb
          - section: Preprocessing
            contents: nbs/preprocessing/*.ipynb
          - section: Data
            contents: nbs/data/*.ipynb
          - section: Layers
            contents: nbs/layers/*.ipynb
          - section: Models
            contents: nbs/models/*.ipynb
          - section: Architectures
            contents: nbs/archs/*.ipynb
          - section: Training
            contents: nbs/training/*.ipynb
          - section: Inference
            contents: nbs/inference/*.ipynb
          - section: Ensembles
            contents: nbs/ensemble/*.ipynb
          - section: Serialization
            contents: nbs/serialization/*.ipynb
          - section: Workflows
            contents: nbs/workflows/*.ipynb
          - section: Devices
            contents: nbs/backends/*.ipynb
          - section: Compatibility
            contents: nbs/compat/*.ipynb
          - section: Utilities
            contents: nbs/utils/*.ipynb
      - CONTRIBUTING.md
      - CHANGELOG.md
