# One vLLM on two pods, with one verdict, and the image from examples/Dockerfile. First make the token:
#   kubectl create secret generic stallwatch --from-literal=token=$(openssl rand -hex 16)
# /livez fails on every pod once action is due, and the whole group is then made anew.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: vllm
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    workerTemplate:  # also the leader's
      metadata:
        labels: {app: vllm}
      spec:
        containers:
          - name: vllm
            image: vllm-watched
            command: [sh, -c]
            args:
              - >-
                [ "$LWS_WORKER_INDEX" = 0 ] || headless=--headless;
                exec stallwatch watch --head "$LWS_LEADER_ADDRESS" --status-host 0.0.0.0 --status-port 9090
                -- vllm serve Qwen/Qwen3-235B-A22B --tensor-parallel-size 8 --pipeline-parallel-size "$LWS_GROUP_SIZE"
                --nnodes "$LWS_GROUP_SIZE" --node-rank "$LWS_WORKER_INDEX" --master-addr "$LWS_LEADER_ADDRESS" $headless
            env:
              - name: STALLWATCH_SECRET
                valueFrom:
                  secretKeyRef: {name: stallwatch, key: token}
            ports:
              - {name: api, containerPort: 8000}
              - {name: status, containerPort: 9090}
            livenessProbe:
              httpGet: {path: /livez, port: status}
            readinessProbe:
              httpGet: {path: /readyz, port: status}
            resources:
              limits: {nvidia.com/gpu: 8}
            volumeMounts:
              - {name: shm, mountPath: /dev/shm}
        volumes:
          - name: shm
            emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm-api
spec:
  selector: {app: vllm, leaderworkerset.sigs.k8s.io/worker-index: "0"}
  ports:
    - {name: api, port: 8000}
