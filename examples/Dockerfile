# vLLM's image with the watchdog in front. From the root of a clone:
#   docker build -f examples/Dockerfile -t vllm-watched .
#   docker run --gpus all --ipc host -p 8000:8000 -v reports:/reports vllm-watched Qwen/Qwen3-8B
FROM vllm/vllm-openai:latest

COPY . /tmp/stallwatch
RUN python3 -m pip install --no-cache-dir /tmp/stallwatch && rm -r /tmp/stallwatch

ENV STALLWATCH_REPORT_DIR=/reports
ENTRYPOINT ["stallwatch", "watch", "--", "vllm", "serve"]
