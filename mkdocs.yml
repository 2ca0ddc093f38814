site_name: peft-adafuse
site_description: A mixture of LoRA experts for Hugging Face PEFT
strict: true

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, toc.integrate]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [style.css]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - tables
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets: {check_paths: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            members: false
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            docstring_section_style: list

nav:
  - Start: index.md
  - Tutorials:
      - Fine-tune with Trainer: tutorials/fine-tune.md
      - TRL, 4 bits, several GPUs: tutorials/trl.md
      - Reinforcement learning: tutorials/grpo.md
      - Combine LoRAs: tutorials/combine.md
      - Keep a library: tutorials/library.md
      - Share on the Hub: tutorials/share.md
      - Generate fast: tutorials/generate.md
      - Serve over HTTP: tutorials/serve.md
      - Shrink experts: tutorials/shrink.md
      - Evaluate: tutorials/evaluate.md
      - Repeat the paper's study: tutorials/paper-study.md
  - Manual:
      - how-it-works.md
      - training.md
      - routing.md
      - combining.md
      - library.md
      - examples.md
      - exporting.md
      - generation.md
      - speculation.md
      - batching.md
      - repeatable.md
      - pools.md
      - server.md
      - tools.md
      - responses.md
      - fleet.md
      - vllm.md
      - quantized.md
      - shrinking.md
      - bottlenecks.md
  - Reference:
      - api.md
      - compatibility.md
      - errors.md
      - saving.md
      - format.md
      - kernels.md
      - performance.md
      - quality.md
      - comparison.md
