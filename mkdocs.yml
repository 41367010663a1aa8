site_name: sr_jax
site_description: Self-Routing Capsule Networks in JAX and Flax
strict: true
use_directory_urls: false
exclude_docs: _site/*.py
hooks: [docs/_site/repository.py, docs/_site/equations.py]
extra_css: [_site/style.css]
watch: [README.md, sr_jax]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # A page loads nothing from another host.
  palette: { primary: blue grey, accent: indigo }
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

markdown_extensions:
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/_site/docstrings.py]
            docstring_options: { warn_missing_types: false }
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            heading_level: 2
            members_order: source
            separate_signature: true
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Learn:
      - Tutorial: tutorial.md
      - How capsules work: capsules.md
      - Published networks: zoo.md
      - Pretrained models:
          - All models: pretrained.md
          - cifar10_sr1: sr_jax/runs/pretrained/cifar10_sr1/README.md
          - cifar10_avgpool: sr_jax/runs/pretrained/cifar10_avgpool/README.md
          - cifar10_sr1_paper: sr_jax/runs/pretrained/cifar10_sr1_paper/README.md
          - cifar10_avgpool_paper: sr_jax/runs/pretrained/cifar10_avgpool_paper/README.md
          - cifar10_sr1_modern: sr_jax/runs/pretrained/cifar10_sr1_modern/README.md
          - cifar10_avgpool_modern: sr_jax/runs/pretrained/cifar10_avgpool_modern/README.md
          - cifar10_sr1_robust: sr_jax/runs/pretrained/cifar10_sr1_robust/README.md
          - cifar10_avgpool_robust: sr_jax/runs/pretrained/cifar10_avgpool_robust/README.md
          - smallnorb_sr1: sr_jax/runs/pretrained/smallnorb_sr1/README.md
      - Findings: findings.md
      - Notebooks:
          - Start in Colab: experiments/notebooks/colab.md
          - Attack a model: experiments/notebooks/attacks.md
          - Look inside routing: experiments/notebooks/routing.md
          - Decode poses: experiments/notebooks/decoder.md
  - Guides:
      - Your own images: own_images.md
      - Built-in data sets: datasets.md
      - Fine-tune, or train adversarially: training.md
      - Score and explain a model: evaluation.md
      - Attack a model: attacks.md
      - Test under shifts: shifts.md
      - Run a sweep: sweeps.md
      - Make a report: reports.md
      - Add your own parts: extending.md
      - From a routing to a paper: your_paper.md
      - Use the layers alone: overlapping_digits.md
      - Serve a model: serving.md
      - Use other frameworks: interop.md
      - Go faster: speed.md
      - Platforms and clusters: clusters.md
  - API reference:
      - Training and models: reference/models.md
      - Attacks: reference/attacks.md
      - Evaluations and sweeps: reference/evaluation.md
      - Routing, layers and losses: reference/layers.md
      - Data and runs: reference/data.md
  - Details:
      - Commands and config fields: configs.md
      - Data and splits: data.md
      - Method and recipes: method.md
      - A run's folder: runs.md
      - Kernels: kernels.md
      - AutoAttack compared: experiments/autoattack/README.md
      - Architecture: architecture.md
      - Upgrading: CHANGELOG.md
