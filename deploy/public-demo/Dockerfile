# The settings of a public demo, on top of the image that the main Dockerfile builds.
# docs/deploy.md explains each. Put your own page's origin here.
ARG IMAGE=gpt2run
FROM ${IMAGE}
ENV GPT2RUN_ALLOWED_ORIGINS=https://demo.example.com \
    GPT2RUN_RATE_LIMIT=20000/hour \
    GPT2RUN_TRUSTED_PROXIES=1 \
    GPT2RUN_MAX_LENGTH=200 \
    GPT2RUN_DEADLINE_MS=30000
# For a template, put it beside this file and add:
# COPY template.toml /app/template.toml
# ENV GPT2RUN_TEMPLATE=/app/template.toml
