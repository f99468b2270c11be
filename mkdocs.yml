site_name: dimly
theme:
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions: [pymdownx.superfences, {toc: {permalink: true}}]
nav:
  - index.md
  - Find the classes: [guide/nothing.md]
  - Label: [guide/language-model.md, guide/rules.md, guide/annotators.md, guide/totals.md, guide/other-tools.md]
  - Check: [guide/review.md, guide/none-of-these.md, trust.md]
  - Improve: [guide/compare.md, guide/plan.md, guide/fine-tuning.md]
  - Ship: [guide/production.md, guide/paper.md]
  - Concepts: [project.md, supervision.md, files.md, models.md, targets.md, command-line.md, pytorch.md, cluster.md]
  - Figures: [benchmarks.md, speed.md]
  - Reference: [reference/python.md, reference/flags.md, reference/job.md, glossary.md]
  - Background: [method.md, architecture.md]
