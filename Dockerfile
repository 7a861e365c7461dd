# megarl with its pinned stack. torch's wheels bring CUDA's libraries; SGLang compiles some kernels with nvcc.
#   docker build -t megarl .
#   docker run --gpus all --ipc host -v "$PWD:/job" -w /job megarl megarl train my.yaml
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libnuma1 make python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/megarl
COPY . .
RUN UV_NO_CACHE=1 make install-sglang
ENV PATH=/opt/megarl/.venv/bin:$PATH

CMD ["megarl", "--help"]
