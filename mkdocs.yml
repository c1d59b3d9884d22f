# Zensical builds the site from this file: see `make docs`.
site_name: treeflow_dist
site_description: Probabilistic regression on tables
use_directory_urls: false
validation:
  invalid_links: true
  invalid_link_anchors: true
theme:
  font: false
  palette: {primary: teal}
  features: [content.code.copy, navigation.sections, navigation.footer]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_", "!_extra_state$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - Home: index.md
  - Tutorials:
      - tutorials/1_shapes.md
      - tutorials/2_diamonds.md
      - tutorials/3_scoring.md
      - tutorials/4_pyro.md
      - tutorials/5_sources.md
      - tutorials/6_two_targets.md
      - tutorials/7_zeros_counts_censoring.md
      - tutorials/8_not_sure.md
      - tutorials/9_forecasting.md
      - tutorials/10_insurance.md
  - Manual:
      - how-it-works.md
      - experts.md
      - tables.md
      - targets.md
      - risk.md
      - unusual-rows.md
      - structure.md
      - pyro.md
      - scoring.md
      - survival.md
      - explanations.md
      - differentiable-trees.md
      - scale-and-limits.md
      - file-format.md
      - migrating.md
  - Reference:
      - api.md
      - benchmarks.md
      - contributing.md
