site_name: pyro_causalnf
theme: readthedocs
nav:
  - index.md
  - Using it:
      - concepts.md
      - tables.md
      - graphs.md
      - queries.md
      - effects.md
      - identification.md
      - hidden.md
      - checks.md
      - plots.md
      - arviz.md
      - fairness.md
      - backdoor.md
      - saving.md
      - scaling.md
  - With Pyro:
      - learners.md
      - handlers.md
      - noise.md
      - flows.md
      - migrating.md
  - Inside:
      - mechanisms.md
      - architecture.md
      - api.md
  - Benchmarks:
      - benchmarks/accuracy.md
      - benchmarks/real.md
      - benchmarks/speed.md
      - benchmarks/coverage.md
      - benchmarks/checks.md
      - benchmarks/tables.md
      - benchmarks/fairness.md
      - benchmarks/backdoor.md
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - tables
  - fenced_code
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            heading_level: 3
            docstring_options:
              warn_missing_types: false
