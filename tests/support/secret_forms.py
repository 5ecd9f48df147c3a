"""Secrets and readable lines that a model wrote without sight of the redactor. Each secret is generated from a seed."""

# ruff: noqa: E501
import base64
import json
import random
import string
from urllib.parse import quote

SEED = 7340129
AN = string.ascii_letters + string.digits
UP = string.ascii_uppercase + string.digits


def cases():
    r = random.Random(SEED)
    out = []

    def t(n, a=AN):
        return "".join(r.choice(a) for _ in range(n))

    def h(n):
        return t(n, "0123456789abcdef")

    def b(x):
        return base64.b64encode(x.encode() if isinstance(x, str) else x).decode()

    def rb(n):
        return b(bytes(r.randrange(256) for _ in range(n)))

    def word(n=3):
        return "".join(r.choice("bdfgklmnprstvz") + r.choice("aeiou") for _ in range(n))

    def pw():
        return word().capitalize() + t(2, string.digits)

    def uid():
        return "-".join(h(n) for n in (8, 4, 4, 4, 12))

    def jwt():
        return ".".join(
            b(x).rstrip("=").replace("+", "-").replace("/", "_")
            for x in (json.dumps({"alg": "RS256"}), json.dumps({"sub": word(6)}), t(48))
        )

    def add(name, where, text, *ss):
        def f(x):
            for i, s in enumerate(ss):
                x = x.replace(f"<{i}>", s)
            return x

        out.append(
            {
                "name": name,
                "where": where,
                "text": f(text) if isinstance(text, str) else [f(x) for x in text],
                "secrets": list(ss),
            }
        )

    def L(name, text, *ss):
        add(name, "log", text, *ss)

    def A(name, text, *ss):
        add(name, "argv", text, *ss)

    def E(name, k, v, *ss):
        add(name, "env", [k, v], *ss)

    L(
        "vllm-args-key-list",
        "INFO 03-02 10:11:12 [utils.py:233] non-default args: {'model': 'Qwen/Qwen3-8B', 'api_key': ['<0>', '<1>'], 'port': 8001}",
        pw(),
        word(5),
    )
    L(
        "sglang-server-args",
        "[2026-03-02 10:11:12] server_args=ServerArgs(model_path='/m', api_key='<0>', admin_api_key='<1>', tp_size=2)",
        word(4),
        t(20),
    )
    L(
        "tgi-rust-debug",
        'INFO text_generation_launcher: Args {\n    model_id: "bigscience/bloom",\n    api_key: Some(\n        "<0>",\n    ),\n    port: 80,\n}',
        pw(),
    )
    L(
        "xtrace-hf-login",
        "+ huggingface-cli login --token <0> --add-to-git-credential",
        "hf" + "_" + t(34, string.ascii_letters),
    )
    L("xtrace-wandb-login", "+ wandb login --relogin <0>", h(40))
    L("xtrace-echo-docker-login", "+ echo <0>\n+ docker login registry.example.com -u ci --password-stdin", pw())
    L("xtrace-test-nonempty", "+ REGISTRY_PASS=<0>\n+ '[' -z <0> ']'", pw())
    L("xtrace-curl-user", "+ curl -fsSL -u deploy:<0> https://nexus.example.com/repository/models/a.tar", pw())
    L("xtrace-aws-configure", "+ aws configure set aws_secret_access_key <0>", rb(30))
    L("xtrace-mc-alias", "+ mc alias set store http://minio.example.com:9000 mluser <0>", pw())
    L(
        "http-client-send",
        "send: b'GET /v1/models HTTP/1.1\\r\\nHost: llm.example.com\\r\\nAuthorization: Basic <0>\\r\\nAccept: */*\\r\\n\\r\\n'",
        b("svc:" + pw()),
    )
    L(
        "curl-verbose-cookie",
        "< HTTP/2 200\n< set-cookie: _oauth2_proxy=<0>; Path=/; HttpOnly\n< content-length: 52",
        t(56),
    )
    L(
        "asgi-header-tuples",
        "DEBUG scope={'type': 'http', 'headers': [(b'host', b'llm:8000'), (b'x-api-key', b'<0>'), (b'accept', b'*/*')]}",
        t(18),
    )
    L(
        "go-header-map",
        'level=debug msg="proxying" headers=map[Accept:[*/*] Ocp-Apim-Subscription-Key:[<0>] User-Agent:[curl/8.5]]',
        h(32),
    )
    L("illegal-header-value", "httpx.LocalProtocolError: Illegal header value b'Bearer <0>\\n'", t(28))
    L(
        "s3-presigned",
        "requests.exceptions.HTTPError: 403 Client Error: Forbidden for url: https://b.s3.example.com/m.safetensors?X-Amz-Expires=3600&X-Amz-Security-Token=<0>&X-Amz-Signature=<1>",
        quote(rb(60), safe=""),
        h(64),
    )
    L(
        "azure-sas",
        "INFO azcopy: source https://acct.blob.example.net/models?sv=2022-11-02&sp=rl&sig=<0>&sr=c",
        quote(rb(32), safe=""),
    )
    L(
        "botocore-sts-xml",
        "botocore.parsers DEBUG Response body: b'<Credentials><SecretAccessKey><0></SecretAccessKey><SessionToken><1></SessionToken></Credentials>'",
        rb(30),
        rb(90),
    )
    L(
        "fsspec-storage-options",
        "TypeError: bad storage_options={'key': 'mluser', 'secret': '<0>', 'client_kwargs': {'endpoint_url': 'http://minio:9000'}}",
        pw(),
    )
    k = "PRIVATE" + " KEY-----"
    L(
        "gcp-account-json",
        '{"type": "service_account", "private_key": "-----BEGIN '
        + k
        + "\\n<0>\\n<1>\\n-----END "
        + k
        + '\\n", "project_id": "ml"}',
        rb(48),
        rb(48),
    )
    L(
        "pem-with-log-prefix",
        "\n".join(
            "(worker pid=41) " + x for x in ("-----BEGIN OPENSSH " + k, "<0>", "<1>", "<2>", "-----END OPENSSH " + k)
        ),
        rb(51),
        rb(51),
        rb(14),
    )
    L(
        "sqlalchemy-url",
        "sqlalchemy.exc.OperationalError: could not connect to postgresql+psycopg2://mlflow:<0>@db.example.com:5432/mlflow",
        word() + "@" + t(4, string.digits),
    )
    L("libpq-dsn", "DEBUG connecting with dsn: host=db port=5432 user=litellm password=<0> dbname=proxy", word(4))
    L(
        "odbc-string",
        "pyodbc.InterfaceError: Driver={ODBC Driver 18};Server=sql.example.com;UID=etl;PWD=<0>;Encrypt=yes",
        pw() + "!",
    )
    L("sql-create-user", "STATEMENT:  CREATE USER trainer WITH PASSWORD '<0>';", pw())
    L(
        "k8s-env-yaml",
        "    env:\n    - name: VLLM_API_KEY\n      value: <0>\n    - name: NCCL_DEBUG\n      value: INFO",
        pw(),
    )
    L(
        "k8s-env-json",
        '{"containers":[{"env":[{"name":"DB_PASSWORD","value":"<0>"},{"name":"PORT","value":"8000"}]}]}',
        word(4),
    )
    L(
        "kubectl-describe-args",
        "    Args:\n      --model\n      /models/llama\n      --api-key\n      <0>\n    State:  Running",
        pw(),
    )
    L(
        "k8s-pull-secret",
        "kind: Secret\ntype: kubernetes.io/dockerconfigjson\ndata:\n  .dockerconfigjson: <0>",
        b(json.dumps({"auths": {"r.example.com": {"auth": b("ci:" + pw())}}})),
    )
    L("yaml-block-scalar", "tracking:\n  user: ml\n  password: >-\n    <0>\n  timeout: 30", pw())
    L(
        "rich-locals",
        "│ ╭──────── locals ────────╮ │\n│ │  repo_id = 'org/model' │ │\n│ │     auth = ('svc', '<0>') │ │",
        pw(),
    )
    L(
        "called-process-error",
        "subprocess.CalledProcessError: Command '['ray', 'start', '--address', 'head:6379', '--redis-password', '<0>']' returned non-zero exit status 1.",
        word(4),
    )
    L(
        "megatron-dotted-args",
        "  wandb_project ................................... pretrain\n  wandb_api_key ................................... <0>\n  world_size ...................................... 8",
        h(40),
    )
    L(
        "escaped-json",
        '{"level":"info","msg":"config {\\"client_id\\": \\"serving\\", \\"client_secret\\": \\"<0>\\"}"}',
        t(5) + "~" + t(24),
    )
    L("netrc", "+ cat /root/.netrc\nmachine pypi.example.com\n  login ci\n  password <0>", pw())
    L(
        "git-clone-token-user",
        "fatal: unable to access 'https://<0>@git.example.com/ml/serving.git/': The requested URL returned error: 403",
        h(40),
    )
    L("jupyter-url", "[I 10:02:11.120 ServerApp]     http://127.0.0.1:8888/lab?token=<0>", h(48))
    L(
        "slack-webhook",
        "urllib3.exceptions.MaxRetryError: HTTPSConnectionPool(host='hooks.slack.com', port=443): Max retries exceeded with url: /services/T"
        + t(9, UP)
        + "/B"
        + t(9, UP)
        + "/<0> (Caused by ConnectTimeoutError)",
        t(24),
    )
    A("argv-several-keys", ["vllm", "serve", "org/m", "--api-key", "<0>", "<1>", "--port", "8000"], pw(), word(5))
    A(
        "argv-json-config",
        [
            "vllm",
            "serve",
            "s3://b/m",
            "--model-loader-extra-config",
            '{"s3_access_key_id":"ml","s3_secret_access_key":"<0>"}',
        ],
        pw(),
    )
    A("argv-hydra-override", ["python", "train.py", "trainer.devices=8", "+logger.comet.api_key=<0>"], t(25))
    A(
        "argv-bash-c",
        ["bash", "-c", "export OPENAI_API_KEY='<0>' && sshpass -p <1> ssh node2 ./start.sh"],
        "sk" + "-" + word(3),
        pw(),
    )
    A("argv-redis-cli", ["redis-cli", "-h", "cache", "-a", "<0>", "ping"], word(4))
    A("argv-kubectl-token", ["kubectl", "--token=<0>", "logs", "vllm-0"], jwt())
    E("env-proxy", "https_proxy", "http://jdoe:<0>@proxy.example.com:3128", word() + "%23" + t(3, string.digits))
    E("env-otel-headers", "OTEL_EXPORTER_OTLP_HEADERS", "x-honeycomb-team=<0>,x-honeycomb-dataset=llm", t(22))
    E(
        "env-azure-connection",
        "AZURE_STORAGE_CONNECTION_STRING",
        "DefaultEndpointsProtocol=https;AccountName=ml;AccountKey=<0>;EndpointSuffix=core.windows.net",
        rb(64),
    )
    E(
        "env-ray-job-config",
        "RAY_JOB_CONFIG_JSON_ENV_VAR",
        '{"runtime_env": {"env_vars": {"MODELSCOPE_SDK_TOKEN": "<0>", "NCCL_DEBUG": "WARN"}}}',
        uid(),
    )
    E("env-redis-url", "LMCACHE_REMOTE_URL", "redis://:<0>@cache:6379/0", pw())
    E("env-passphrase", "TLS_KEY_PASSPHRASE", "<0> <1> <2>", word(), word(), word())
    return out


def readable():
    r = random.Random(SEED + 1)
    out = []

    def h(n):
        return "".join(r.choice("0123456789abcdef") for _ in range(n))

    def R(name, text, *keep):
        out.append({"name": name, "text": text.format(*keep), "keep": list(keep)})

    R("token-limits", "Chunked prefill is enabled with {} and {}", "max_num_batched_tokens=8192", "max_tokens=512")
    R("special-tokens", "special tokens: {{{}, {}}}", "'eos_token': '<|im_end|>'", "'pad_token': '[PAD]'")
    R("llamacpp-bos", "print_info: BOS token        = {}", "128000 '<|begin_of_text|>'")
    R(
        "sglang-decode",
        "Decode batch. #running-req: 4, {}, {}, gen throughput {}",
        "#token: 18342",
        "token usage: 0.93",
        "(token/s): 212.40",
    )
    R("tokenizer-path", "config: {}, {}", "tokenizer='meta-llama/Llama-3.1-8B-Instruct'", "tokenizer_mode=auto")
    R("revision", "Loading org/model at revision={}", h(40))
    R("image-digest", "Pulled image vllm/vllm-openai@sha256:{}", h(64))
    R("gpu-uuid", "GPU 3: NVIDIA H100 (UUID: {})", "GPU-" + "-".join(h(n) for n in (8, 4, 4, 4, 12)))
    R("request-id", "Aborted request {}.", "chatcmpl-" + h(32))
    R(
        "nccl-commid",
        "node1:77:77 [0] NCCL INFO ncclCommInitRank comm {} rank 0 nranks 8 commId {} - Init START",
        "0x55" + h(10),
        "0x" + h(16),
    )
    R(
        "mangled-symbol",
        "ImportError: flash_attn_2_cuda.so: undefined symbol: {}",
        "_ZN3c104cuda29c10_cuda_check_implementationEiPKcS2_ib",
    )
    R("key-error", "KeyError: {}", "'model.layers.0.self_attn.k_proj.weight_scale'")
    R(
        "store-key",
        "retrieving ncclUniqueId from [0] via c10d key-value store by key {}, wait timeout, keys: {}",
        "'0:1'",
        "/default_pg/0//cuda//0",
    )
    R("unset-keys", "ServerArgs({}, {}, {})", "api_key=None", "hf_token=None", "use_auth_token=False")
    R("auth-failure", 'FATAL: password {} for user "mlflow"', "authentication failed")
    R("k8s-secret-name", 'MountVolume.SetUp failed for volume "creds" : secret {} not found', '"hf-token-secret"')
    R(
        "source-line",
        '  File "hub.py", line 403, in cached_file\n    {}',
        "resolved = hf_hub_download(repo_id, token=token, revision=revision)",
    )
    R("token-path", "PermissionError: [Errno 13] Permission denied: {}", "'/root/.cache/huggingface/token'")
    R("keyfile-path", "non-default args: {{'ssl_keyfile': {}}}", "'/etc/tls/server.key'")
    R(
        "kv-heads",
        "llama_model_loader: - kv   8: {} u32 = 8; config {}",
        "llama.attention.key_length",
        "num_key_value_heads=8",
    )
    R(
        "compile-pass",
        "PassManager::run failed in pass: {}; {}",
        "TritonGPUCoalesce",
        "pass_config={'enable_fusion': True}",
    )
    R(
        "inductor-cache",
        "FileNotFoundError: /tmp/torchinductor_root/{}.py",
        "c7/c7" + "".join(r.choice("abcdefghijklmnopqrstuvwxyz234567") for _ in range(50)),
    )
    R("ray-session", "Logs in /tmp/ray/{}; actor_id: {}", "session_2026-03-02_10-11-12_123456_77", h(24) + "01000000")
    R("rdma-keys", "NET/IB: completion with error 12, {} {} {}", "rkey=0x1fe4a2", "lkey=0x1fe3b0", "pkey=0xffff")
    R("token-prose", "Invalid user token: {}. Unexpected token: {}", "expired or revoked", "'<' at position 0")
    return out
