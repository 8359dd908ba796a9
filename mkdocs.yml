# The manual as a site. `make docs` builds it into site/. Neither the build nor the pages use the network.
site_name: Repertory
site_description: A fast, fault-tolerant distributed reinforcement-learning runtime
use_directory_urls: false # so that site/index.html can be opened without a server
exclude_docs: |
  *.py
  __pycache__/

nav:
  - index.md
  - guide/install.md
  - tutorial.md
  - Guide:
      - guide/environments.md
      - guide/batched.md
      - guide/external.md
      - guide/scores.md
      - guide/data.md
      - guide/goals.md
      - guide/agents.md
      - guide/extending.md
      - guide/own-algorithm.md
      - guide/native.md
      - guide/gpu.md
      - guide/python.md
      - guide/steering.md
      - guide/watching.md
      - guide/searching.md
      - guide/machines.md
      - guide/learners.md
      - guide/sizing.md
      - guide/deploy.md
      - guide/serving.md
      - guide/smaller.md
      - guide/checkpoints.md
      - guide/faults.md
      - guide/tuning.md
      - guide/migrating.md
  - Algorithms:
      - algorithms/index.md
      - algorithms/dqn.md
      - algorithms/sac.md
      - algorithms/td3.md
      - algorithms/ppo.md
      - algorithms/appo.md
      - algorithms/impala.md
      - algorithms/a3c.md
      - algorithms/bc.md
      - algorithms/iql.md
      - algorithms/vdn.md
      - algorithms/qmix.md
  - Reference:
      - reference/commands.md
      - reference/config.md
      - reference/api.md
      - reference/http.md
  - Design:
      - design/architecture.md
      - design/native-path.md
      - design/protocol.md
      - design/performance.md
      - design/results.md
  - glossary.md
  - contributing.md

# A strict build fails on each of these.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # the theme would fetch its fonts from Google
  features:
    - content.code.copy
    - navigation.footer
    - navigation.indexes
    - navigation.sections
extra_css:
  - site.css

markdown_extensions:
  - tables
  - toc:
      permalink: true
      toc_depth: 3
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.arithmatex: # finds the equations, for the hook below to render
      generic: true
      inline_syntax: [dollar]
      block_syntax: [dollar]

hooks:
  - docs/equations.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            show_labels: false
            show_if_no_docstring: true
            members: false # reference/api.md lists the public ones
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              warn_missing_types: false # a compiled function's types are in its stub
