# docker build -t gpt2run .                             for a CPU, with model/ baked in as int8
# docker build -t gpt2run --build-arg VARIANT=gpu .     with CUDA, and model/ as float16
# MODEL=stock bakes in OpenAI's 124M; MODEL=none leaves the model to GPT2RUN_MODEL.
# MODEL=prepared takes the bundles that `gpt2run deploy` has put in model/, beside a copy of this file.
# The tag names no patch release, so each build has the latest security updates.
ARG BASE=python:3.11-slim-bookworm
ARG VARIANT=cpu

FROM --platform=linux/amd64 ${BASE} AS base
# The platforms mount the driver under /usr/local/nvidia. /opt/cuda is empty in the CPU variant.
ENV PATH=/opt/venv/bin:/opt/cuda/nvidia/cuda_nvcc/bin:/usr/local/nvidia/bin:/usr/local/bin:/usr/bin:/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/opt/cuda/lib \
    XLA_FLAGS=--xla_gpu_cuda_data_dir=/opt/cuda/nvidia/cuda_nvcc \
    GPT2RUN_CACHE_DIR=/app/cache \
    LANG=C.UTF-8 \
    PYTHONUNBUFFERED=1
WORKDIR /app
# The base has no .pyc files and our user can write none, so each process would compile its imports.
RUN python3 -m compileall -q -j 0 --invalidation-mode unchecked-hash \
      -x '/(tests?|site-packages|idlelib|lib2to3|turtledemo)/' \
      "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"

# The large layers depend on the lock files alone, so a new model or source change reuses them.
FROM base AS packages
ARG VARIANT
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
COPY requirements.txt /tmp/
RUN python3 -m venv /opt/venv \
 && grep -v '^-e' /tmp/requirements.txt > /tmp/pinned.txt \
 && if [ "$VARIANT" = cpu ]; then sed -i 's/^tensorflow==/tensorflow-cpu==/' /tmp/pinned.txt; fi \
 && pip install --quiet --no-compile --no-deps -r /tmp/pinned.txt \
 && cd /opt/venv/lib/python*/site-packages \
 && ln -s /opt/cuda/nvidia nvidia \
 && printf '/opt/gpt2run\n/opt/cuda\n' > gpt2run.pth \
 && printf '#!/opt/venv/bin/python\nfrom gpt2run.__main__ import main\nmain()\n' > /opt/venv/bin/gpt2run \
 && chmod 755 /opt/venv/bin/gpt2run \
 && apt-get update -qq && apt-get install -y -qq --no-install-recommends g++ > /dev/null

FROM packages AS slim
COPY deploy/slim.sh /tmp/
RUN sh /tmp/slim.sh

FROM base AS cuda
ARG VARIANT
COPY deploy/requirements-cuda.txt /tmp/
RUN mkdir -p /opt/cuda/lib \
 && case "$VARIANT" in \
      cpu) ;; \
      gpu) python3 -m venv /tmp/pip \
        && /tmp/pip/bin/pip install --quiet --no-cache-dir --no-deps --target /opt/cuda \
             -r /tmp/requirements-cuda.txt \
        && find /opt/cuda/nvidia -name '*.a' -delete \
        && ln -s /opt/cuda/nvidia/*/lib/lib*.so* /opt/cuda/lib/ ;; \
      *) echo "VARIANT must be cpu or gpu, not $VARIANT" >&2; exit 1 ;; \
    esac

# Cloud Build also converts the model, runs the tests and deploys from this stage.
FROM packages AS build
COPY src/gpt2run /opt/gpt2run/gpt2run
RUN chmod -R a+rX /opt/gpt2run \
 && python -m compileall -q --invalidation-mode unchecked-hash /opt/gpt2run \
 && python -c 'import pathlib, gpt2run.backend.native.build as b; b.build_ops(pathlib.Path("/app/cache"))'

FROM build AS bundle
ARG VARIANT
ARG MODEL=model/
ARG MODEL_FOLDER=model
COPY deploy/bake.sh /tmp/
COPY ${MODEL_FOLDER} /tmp/source/model
RUN sh /tmp/bake.sh "$VARIANT" "$MODEL" /tmp/source/model /app/model

FROM base
ARG VARIANT
COPY --from=slim /opt/venv /opt/venv
COPY --from=cuda /opt/cuda /opt/cuda
COPY deploy/check_cuda.py /opt/check_cuda.py
RUN /usr/sbin/useradd --uid 10001 --user-group --create-home gpt2run \
 && if [ "$VARIANT" = gpu ]; then python /opt/check_cuda.py; fi
COPY --from=build /opt/gpt2run /opt/gpt2run
COPY --from=build --chown=10001:10001 /app/cache /app/cache
COPY --from=bundle /app/model /app/model
# With the device named, the GPU variant refuses to start rather than fall back to the CPU.
ENV GPT2RUN_HOST=0.0.0.0 GPT2RUN_DEVICE=${VARIANT} GPT2RUN_MODEL=/app/model
# A key for links that was made here would go with the container, so give it GPT2RUN_LINK_KEY.
ENV XDG_DATA_HOME=/nonexistent
USER 10001:10001
EXPOSE 8080
ENTRYPOINT ["gpt2run"]
CMD ["serve"]
