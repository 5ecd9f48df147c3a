# The server starts only on a node that passes. `kubectl logs llm -c check` shows why one didn't.
apiVersion: v1
kind: Pod
metadata:
  name: llm
spec:
  initContainers:
    - name: check
      # The server's own image, so that its torch, NCCL and CUDA are what is checked.
      image: &image example.com/your-image-with-stallwatch
      command: [stallwatch, check, --expect-gpus, "2", --timeout, "300", --report-dir, /reports]
      terminationMessagePolicy: FallbackToLogsOnError
      # An init container's GPUs are handed on to the server.
      resources: &gpus
        limits:
          nvidia.com/gpu: 2
      volumeMounts: &mounts
        - { name: shm, mountPath: /dev/shm }
        - { name: reports, mountPath: /reports }
  containers:
    - name: server
      image: *image
      command: [stallwatch, serve, Qwen/Qwen3-8B, --watch, -tp, "2", --host, 0.0.0.0]
      resources: *gpus
      volumeMounts: *mounts
  volumes:
    - name: shm
      emptyDir: { medium: Memory, sizeLimit: 16Gi }
    - name: reports
      emptyDir: {}
