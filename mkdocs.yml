site_name: dimly
strict: true
exclude_docs: "*.py"
hooks: [docs/hooks.py]
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions: [pymdownx.superfences, {toc: {permalink: true}}]
nav:
  - index.md
  - Guides:
      - guide/rules.md
      - guide/language-model.md
      - guide/annotators.md
      - guide/totals.md
      - guide/nothing.md
      - guide/none-of-these.md
      - guide/review.md
      - guide/production.md
      - guide/paper.md
      - guide/other-tools.md
  - Topics: [supervision.md, rules.md, files.md, models.md, pretrained.md, targets.md, trust.md, command-line.md, pytorch.md, cluster.md]
  - Figures: [benchmarks.md, speed.md]
  - Reference: [reference/python.md, reference/flags.md, glossary.md]
  - Background: [method.md, architecture.md]
