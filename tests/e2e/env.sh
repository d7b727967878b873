# Sourced by setup, run and manual.

export REAL_VLLM_HOME=${REAL_VLLM_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/pdproxy-e2e}
export REAL_VLLM_MODEL=${REAL_VLLM_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}

export HF_HOME=$REAL_VLLM_HOME/hf
export VLLM_CACHE_ROOT=$REAL_VLLM_HOME/vllm VLLM_CONFIG_ROOT=$REAL_VLLM_HOME/vllm
export VLLM_TARGET_DEVICE=cpu VLLM_HOST_IP=127.0.0.1
export HF_HUB_DISABLE_TELEMETRY=1 VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1

# Bytecode halves an engine's start-up time. It goes to the cache, not the checkout.
export PYTHONPYCACHEPREFIX=$REAL_VLLM_HOME/bytecode
unset PYTHONDONTWRITEBYTECODE
