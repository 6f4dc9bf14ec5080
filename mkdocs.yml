site_name: Denoised
site_description: Serve diffusion language models from a Redis job queue.
strict: true
use_directory_urls: false  # so that the built site also opens from a disk
theme:
  name: mkdocs
  highlightjs: false  # it would be fetched from another site
hooks: [scripts/mkdocs_hooks.py]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /repository/

nav:
  - Overview: index.md
  - Guides:
      - quickstart.md
      - backend.md
      - choosing-a-model.md
      - tune.md
      - operations.md
      - backlog.md
      - research.md
  - Reference:
      - Jobs:
          - cli.md
          - client.md
          - batch.md
          - protocol.md
          - controls.md
          - grammars.md
          - tools.md
          - images.md
          - guarantees.md
          - limits.md
      - The gateway:
          - gateways.md
          - responses.md
          - batch-api.md
          - tgis.md
          - clients.md
          - keys.md
          - tenants.md
          - webhooks.md
      - Models and hardware:
          - models.md
          - drafting.md
          - gpu.md
          - 4-bit.md
          - tensor-parallel.md
      - Operations:
          - servers.md
          - containers.md
          - monitoring.md
          - metrics.md
          - faults.md
      - Speed:
          - performance.md
          - scale.md
          - bench.md
  - For contributors:
      - architecture.md
      - adding-a-model.md
      - contributing.md
