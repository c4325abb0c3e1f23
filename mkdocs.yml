site_name: fedshift
site_dir: build/site
theme:
  name: readthedocs
  highlightjs: false
exclude_docs: "*.dot"
validation:
  omitted_files: warn
  anchors: warn
  links:
    not_found: ignore # Some links lead into the source. The tests check those.
nav:
  - index.md
  - Tutorials:
      - tutorials/hospital-study.md
      - tutorials/private-federation.md
      - tutorials/new-method.md
  - Guides:
      - guides/data.md
      - guides/runs.md
      - guides/study.md
      - guides/decisions.md
      - guides/handing-on.md
      - guides/adapting.md
      - guides/lifecycle.md
      - guides/backbones.md
      - guides/deployment.md
      - guides/site.md
      - guides/image.md
      - guides/privacy.md
      - guides/experiments.md
      - guides/papers.md
      - guides/python.md
      - guides/flower.md
      - guides/writing-a-method.md
  - Reference:
      - reference/glossary.md
      - reference/methods.md
      - reference/settings.md
      - reference/command-line.md
      - reference/python-interface.md
      - reference/method-interface.md
      - results.md
      - reference/speed.md
  - Explanation:
      - explanation/scenarios.md
      - explanation/trust.md
      - explanation/fedridge.md
      - explanation/fedtune.md
      - explanation/reffil.md
      - explanation/fdac.md
      - explanation/architecture.md
