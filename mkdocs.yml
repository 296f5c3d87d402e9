site_name: relay-gym
site_description: Gymnasium environments for reinforcement learning on tensor compilers
strict: true
hooks: [docs/hooks.py]
exclude_docs: "*.py\n__pycache__"
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: material
  font: false # It would be fetched from another site.
  features: [navigation.sections, content.code.copy]

markdown_extensions: [pymdownx.highlight, pymdownx.superfences]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: null
            heading_level: 3
            inherited_members: false
            members_order: source
            merge_init_into_class: true
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - Tutorials:
      - tutorials/first-agent.md
      - tutorials/play.md
  - Tasks:
      - tasks/graph-build.md
      - tasks/rewrite.md
      - tasks/optimize.md
      - tasks/layout.md
  - Guides:
      - guides/scoring.md
      - guides/training.md
      - guides/language-models.md
      - guides/offline-data.md
      - guides/graph-networks.md
      - guides/importing.md
      - guides/tracing.md
      - guides/vertex-programs.md
      - guides/generators.md
      - guides/rewriting.md
      - guides/faster-models.md
      - guides/cost-model.md
      - guides/finding-faults.md
      - guides/coverage.md
      - guides/own-builds.md
      - guides/extending.md
      - guides/clusters.md
      - guides/compilergym.md
  - Reference:
      - reference/wrappers.md
      - reference/benchmarks.md
      - reference/tpugraphs.md
      - reference/operators.md
      - reference/relay-text.md
      - reference/backends.md
      - reference/passes.md
      - reference/known-faults.md
      - reference/results.md
      - reference/formats.md
      - reference/api.md
      - reference/glossary.md
      - reference/architecture.md
  - The project:
      - CHANGELOG.md
      - CONTRIBUTING.md
