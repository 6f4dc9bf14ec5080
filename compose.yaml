# docker compose --profile gpu up --build
# docker compose --profile cpu up --build --scale worker-cpu=2
name: denoised

# Whoever reaches Redis can run and read jobs. So once the gateway has keys, Redis has a password.
x-redis-password: &redis-password ${DENOISED_REDIS_PASSWORD:-${DENOISED_API_KEY:-}}

x-service: &service
  init: true
  restart: unless-stopped
  stop_grace_period: 45s  # longer than a drain
  depends_on:
    server:
      condition: service_healthy

x-worker: &worker
  <<: *service
  volumes: [models:/cache]
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/readyz')"]
    interval: 10s
    timeout: 5s
    start_period: 30m  # the first start downloads the model

x-worker-environment: &worker-environment
  DENOISED_REDIS_URL: redis://server:6379
  DENOISED_REDIS_PASSWORD: *redis-password
  HF_TOKEN: ${HF_TOKEN:-}
  OTEL_EXPORTER_OTLP_ENDPOINT: ${OTEL_EXPORTER_OTLP_ENDPOINT:-}

services:
  server:
    image: redis:8.8  # it recovers cleanly from a torn append-only file: see docs/faults.md
    command: [
      redis-server, --appendonly, "yes", --save, "", --maxmemory-policy, noeviction,
      --requirepass, *redis-password,
    ]
    environment:
      REDISCLI_AUTH: *redis-password  # for the health check
    restart: unless-stopped
    ports: ["127.0.0.1:6379:6379"]
    volumes: [queue:/data]
    healthcheck:
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 2s
      timeout: 2s
      start_period: 5m  # while it replays its append-only file

  gateway:
    <<: *service
    build: {context: ., target: gateway}
    command: [gateway]
    environment:
      DENOISED_REDIS_URL: redis://server:6379
      DENOISED_REDIS_PASSWORD: *redis-password
      DENOISED_API_KEY: ${DENOISED_API_KEY:-}
      DENOISED_NO_AUTH: "true"  # remove it if you publish the ports beyond loopback
      DENOISED_ALLOWED_HOST: ${DENOISED_ALLOWED_HOST:-gateway}
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8033:8033"]
    volumes: [files:/data]  # uploads and the results of batches
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/live')"]
      interval: 10s
      timeout: 5s

  # One container, with a worker for each of the machine's GPUs.
  worker-gpu:
    <<: *worker
    profiles: [gpu]
    build: {context: ., target: cuda}
    command: [worker, --gpus, all]
    environment:
      <<: *worker-environment
      DENOISED_MODEL: ${DENOISED_MODEL:-GSAI-ML/LLaDA-8B-Instruct}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  # As many containers as --scale says. Each takes as many threads as it has cores.
  worker-cpu:
    <<: *worker
    profiles: [cpu]
    build: {context: ., target: cpu}
    command: [worker]
    environment:
      <<: *worker-environment
      DENOISED_MODEL: ${DENOISED_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    cpus: ${WORKER_CPUS:-2}

volumes:
  queue:
  files:
  models:
