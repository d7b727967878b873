#!/usr/bin/env bash
#SBATCH --job-name=pdproxy
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --signal=B:TERM@660
#
# Serves MODEL over MoRI-IO, with a worker on each node and the proxy on the first:
#
#     sbatch --nodes=4 --export=ALL,MODEL=Qwen/Qwen3-32B,PREFILL_NODES=1 deploy/slurm.sbatch
set -euo pipefail
: "${MODEL:?name the model}" "${PREFILL_NODES:=1}" "${TP:=8}" "${MODE:=write}"
: "${PORT:=30000}" "${DISCOVERY_PORT:=36367}" "${WORKER_PORT:=8000}" "${MAX_RESTARTS:=5}"

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
if ((PREFILL_NODES < 1 || PREFILL_NODES >= ${#nodes[@]})); then
    echo "PREFILL_NODES must be at least 1, and leave one of the job's ${#nodes[@]} nodes for decode" >&2
    exit 1
fi
addresses=() layout=()
for index in "${!nodes[@]}"; do
    addresses+=("$(getent ahostsv4 "${nodes[index]}" | awk 'NR == 1 { print $1 }')")
    if ((index < PREFILL_NODES)); then role=--prefill; else role=--decode; fi
    layout+=("$role" "${addresses[index]}:$WORKER_PORT,tp=$TP")
done
discovery=${addresses[0]}:$DISCOVERY_PORT

# Runs one node's worker, and starts it again if it fails. Its peers would keep stale memory keys for
# its old handshake port, so each start gets a new one.
run_worker() {
    local index=$1 start config
    for ((start = 0; start <= MAX_RESTARTS; start++)); do
        config=$(pdproxy worker-config --mode "$MODE" --proxy "$discovery" "${layout[@]}" --start "$start" | sed -n "$((index + 1))p")
        srun --nodes=1 --ntasks=1 --nodelist="${nodes[index]}" vllm serve "$MODEL" --port "$WORKER_PORT" \
            --tensor-parallel-size "$TP" --kv-transfer-config "$config" && return
    done
}
# A mistake in the layout ends the job here.
pdproxy worker-config --mode "$MODE" --proxy "$discovery" "${layout[@]}" > /dev/null

for index in "${!nodes[@]}"; do
    run_worker "$index" &
done
echo "Once its workers have started, the proxy serves on http://${addresses[0]}:$PORT"

state=$(mktemp --directory)
# Otherwise the workers' loops would take the end of the job for a failure, and start them again.
trap 'kill $(jobs -p) 2> /dev/null || true; rm -r "$state"' EXIT
# Slurm sends SIGTERM shortly before the time limit (see --signal above). Only the proxy is stopped,
# so that it can finish its streams. Slurm ends the workers when this script exits.
trap 'kill -TERM "$proxy"; wait "$proxy"; exit' TERM

# A proxy that fails is started again, and finds the drains, weights and workers' restarts in its
# state file. Only this job's nodes may register.
for ((start = 0; start <= MAX_RESTARTS; start++)); do
    pdproxy --vllm-pd-disaggregation --kv-connector moriio --vllm-discovery-address "$discovery" \
        --discovery-allow "${addresses[@]}" --host "${addresses[0]}" --port "$PORT" \
        --state-file "$state/state.json" &
    proxy=$!
    wait "$proxy" && exit
done
exit 1
