#!/bin/bash
#$ -S /bin/bash
#$ -cwd
#$ -l h_rt=4:00:00
set -e

# The other way: the server in the background, and `wait` in the place of a guessed `sleep`.
port=${PORT:-8000} status_port=${STATUS_PORT:-9090}
stallwatch watch --on-stall exit --report-dir "stallwatch-$JOB_ID" --status-port "$status_port" \
    -- vllm serve Qwen/Qwen3-8B --host 127.0.0.1 --port "$port" &
server=$!
trap 'kill $server; wait $server || true' EXIT

stallwatch wait "127.0.0.1:$status_port"  # fails at once if the server crashes
OPENAI_BASE_URL="http://127.0.0.1:$port/v1" python client.py
