# megarl with its pinned stack, Transformer Engine and NVIDIA's apex. No dependency is patched.
#   docker build -t megarl .
#   docker run --gpus all --ipc host -v "$PWD:/job" -w /job megarl megarl train my.yaml
# The base has nvcc, for apex and SGLang's kernels, and no cuDNN, which Transformer Engine would prefer to torch's.
ARG BASE=docker.io/nvidia/cuda:13.0.2-devel-ubuntu24.04
FROM ${BASE}

RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        bubblewrap ca-certificates g++ git ibverbs-providers libnuma1 make python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/megarl
ENV UV_NO_CACHE=1

# The long builds come first, with only the files that they need, so that a change of the source keeps them.
COPY pyproject.toml requirements.txt LICENSE ./
COPY tools/install.sh tools/install_te.sh tools/
COPY megarl/core/version.py megarl/core/
RUN touch README.md && tools/install.sh sglang,fla,quantize,trackers,reasoning-gym
ARG MAX_JOBS=16
RUN tools/install_te.sh .venv

# PyPI's `apex` is an unrelated package. The import fails the build if apex left its extensions out.
# An empty revision leaves apex out, for a build that cannot reach its repository.
ARG APEX_REVISION=1bcf66dc11c3f614d6a071b1bb39854189ea3110
ARG TORCH_CUDA_ARCH_LIST="8.0;8.9;9.0;10.0"
ENV PATH=/opt/megarl/.venv/bin:$PATH
RUN if [ -n "$APEX_REVISION" ]; then \
        APEX_CPP_EXT=1 APEX_CUDA_EXT=1 .tools/bin/uv pip install --python .venv --no-build-isolation --no-deps \
            "apex @ git+https://github.com/NVIDIA/apex@${APEX_REVISION}" \
        && python -c "import torch, amp_C, fused_weight_gradient_mlp_cuda"; \
    fi

COPY . .
# Compiled now, since a container's root can be read-only. The imports fail the build if the stack does not load.
RUN python -m compileall -q megarl \
    && python -c "from megarl.platform.device import activate; activate(True); import megarl.loop; \
from megatron.core.extensions.transformer_engine import HAVE_TE; assert HAVE_TE"
CMD ["megarl", "doctor"]
