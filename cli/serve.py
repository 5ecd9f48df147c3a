"""`stallwatch serve`: its options."""

import json
import os
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from stallwatch.cli import completion
from stallwatch.cli import watch_options as watching
from stallwatch.cli.errors import refuse
from stallwatch.cli.option import option
from stallwatch.cli.requirements import require_engine, require_linux

EXAMPLES = """
    stallwatch serve HuggingFaceTB/SmolLM2-135M-Instruct --watch
    stallwatch serve Qwen/Qwen3-8B -tp 2 --watch --on-stall restart
"""
_JSON_OPTIONS = (
    "pooler_config",
    "default_chat_template_kwargs",
    "override_generation_config",
    "hf_overrides",
    "limit_mm_per_prompt",
    "mm_processor_kwargs",
    "speculative_config",
)
_LIST_OPTIONS = ("allowed_origins", "allowed_methods", "allowed_headers", "lora_modules", "allowed_media_domains")
_server, _engine = partial(option, "Server"), partial(option, "Engine")


def _choice(section: str, flags: str, text: str) -> Any:
    name = flags.split()[0].removeprefix("--").replace("-", "_")
    return option(section, f"{flags} NAME", text, completion.engine_choices(name))


def serve(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A hub id or a folder.", metavar="MODEL")],
    watch: Annotated[bool, option("Options", "--watch", "Run under the watchdog.")] = False,
    stall_after: watching.StallAfter = None,
    act_after: watching.ActAfter = 180,
    act_on_unknown: watching.ActOnUnknown = None,
    ready_timeout: watching.ReadyTimeout = None,
    on_stall: watching.OnStall = "report",
    max_restarts: watching.MaxRestarts = None,
    name: watching.Name = None,
    webhook: watching.Webhooks = None,
    on_report: watching.OnReport = None,
    alert_on_unknown: watching.AlertOnUnknown = False,
    report_dir: watching.ReportDir = None,
    full_logs: watching.FullLogs = False,
    gpu_core_dump: watching.GpuCoreDump = False,
    then: watching.Then = None,
    host: Annotated[str, _server("--host HOST", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _server("--port PORT", "0 lets the system choose.")] = 8000,
    served_model_name: Annotated[
        list[str] | None, _server("--served-model-name NAME", "The model's name in the API. May be repeated.")
    ] = None,
    api_key: Annotated[
        list[str] | None,
        _server(
            "--api-key KEY",
            "Clients must send it. May be repeated. Prefer STALLWATCH_API_KEY, which `ps` doesn't show.",
            variables=["STALLWATCH_API_KEY", "VLLM_API_KEY"],
        ),
    ] = None,
    allowed_origins: Annotated[
        list[str] | None, _server("--allowed-origins ORIGIN", "Web pages that may call the server. Default: none.")
    ] = None,
    allowed_methods: Annotated[
        list[str] | None, _server("--allowed-methods METHOD", "For those pages. Default: all.")
    ] = None,
    allowed_headers: Annotated[
        list[str] | None, _server("--allowed-headers HEADER", "For those pages. Default: all.")
    ] = None,
    allow_credentials: Annotated[bool, _server("--allow-credentials", "Those pages may send cookies.")] = False,
    ssl_certfile: Annotated[str | None, _server("--ssl-certfile FILE", "Serve HTTPS with this certificate.")] = None,
    ssl_keyfile: Annotated[str | None, _server("--ssl-keyfile FILE", "Its key, unless that file has it too.")] = None,
    ssl_ca_certs: Annotated[str | None, _server("--ssl-ca-certs FILE", "Who signs the clients' certificates.")] = None,
    ssl_cert_reqs: Annotated[int, _server("--ssl-cert-reqs N", "A client's certificate: 1 optional, 2 required.")] = 0,
    ssl_ciphers: Annotated[str | None, _server("--ssl-ciphers LIST", "For TLS 1.2, in OpenSSL's form.")] = None,
    chat_template: Annotated[
        str | None, _server("--chat-template FILE", "A Jinja file, or the template itself.")
    ] = None,
    default_chat_template_kwargs: Annotated[
        str | None,
        _server("--default-chat-template-kwargs JSON", "Variables for the chat template. A request's own win."),
    ] = None,
    enable_auto_tool_choice: Annotated[
        bool, _server("--enable-auto-tool-choice", "Let the model decide whether to call tools.")
    ] = False,
    tool_call_parser: Annotated[
        str | None,
        _choice("Server", "--tool-call-parser", "The model's format, such as hermes, qwen3_coder or gemma4."),
    ] = None,
    reasoning_parser: Annotated[
        str | None, _choice("Server", "--reasoning-parser", "The model's format, such as qwen3 or deepseek_r1.")
    ] = None,
    generation_config: Annotated[
        str,
        _choice("Server", "--generation-config", "Sampling defaults: auto for the model's own, vllm for neutral ones."),
    ] = "auto",
    override_generation_config: Annotated[
        str | None, _server("--override-generation-config JSON", "Sampling defaults of yours.")
    ] = None,
    allowed_media_domains: Annotated[
        list[str] | None, _server("--allowed-media-domains HOST", "Hosts to fetch images from. Default: none.")
    ] = None,
    max_logprobs: Annotated[int, _server("--max-logprobs N", "The most top logprobs that a request may ask for.")] = 20,
    max_num_queued_reqs: Annotated[
        int, _server("--max-num-queued-reqs N", "Sequences running or waiting; more get 429.")
    ] = 1024,
    max_body_bytes: Annotated[int, _server("--max-body-bytes SIZE", "A larger request gets 413.")] = 8 << 20,
    shutdown_timeout: Annotated[
        float, _server("--shutdown-timeout SECONDS", "How long open requests may go on after SIGTERM.")
    ] = 3,
    max_pause: Annotated[
        float, _server("--max-pause SECONDS", "How long requests wait for ranks that the watchdog replaces.")
    ] = 300,
    tensor_parallel_size: Annotated[int, _engine("--tensor-parallel-size -tp N", "How many ranks.")] = 1,
    distributed_executor_backend: Annotated[
        str,
        _choice("Engine", "--distributed-executor-backend", "mp for processes on this host, or ray for a Ray cluster."),
    ] = "mp",
    device: Annotated[str, _choice("Engine", "--device", "auto, cuda or cpu.")] = "auto",
    dtype: Annotated[str, _choice("Engine", "--dtype", "auto, bfloat16, float16 (half) or float32 (float).")] = "auto",
    quantization: Annotated[
        str | None,
        _choice("Engine", "--quantization -q", "fp8 or int4 rounds the weights. A checkpoint needs no flag."),
    ] = None,
    enable_lora: Annotated[bool, _engine("--enable-lora/--no-enable-lora", "Serve LoRA adapters too.")] = False,
    lora_modules: Annotated[
        list[str] | None, _engine("--lora-modules NAME=DIR", "An adapter, and its name in the API. May be repeated.")
    ] = None,
    max_loras: Annotated[int, _engine("--max-loras N", "Different adapters in a step.")] = 4,
    max_lora_rank: Annotated[int, _engine("--max-lora-rank N", "The highest rank that an adapter may have.")] = 16,
    model_impl: Annotated[
        str, _choice("Engine", "--model-impl", "auto, vllm for our own decoder only, or transformers.")
    ] = "auto",
    attention_backend: Annotated[
        str, _choice("Engine", "--attention-backend", "auto, TRITON_ATTN (on GPUs) or TORCH_SDPA.")
    ] = "auto",
    runner: Annotated[
        str, _choice("Engine", "--runner", "auto, generate, or pooling for embeddings and scores.")
    ] = "auto",
    convert: Annotated[
        str, _choice("Engine", "--convert", "auto, none, embed to leave out the model's head, or classify.")
    ] = "auto",
    task: Annotated[str, _choice("Engine", "--task", "The older form of --runner and --convert.")] = "auto",
    pooler_config: Annotated[
        str | None, _engine("--pooler-config JSON", "Overrides the model's pooling_type and use_activation.")
    ] = None,
    seed: Annotated[int | None, _engine("--seed N", "Makes the seeds of requests that bring none.")] = None,
    hf_overrides: Annotated[str | None, _engine("--hf-overrides JSON", "Changes to the model's config.json.")] = None,
    language_model_only: Annotated[bool, _engine("--language-model-only", "Take no images.")] = False,
    limit_mm_per_prompt: Annotated[
        str | None, _engine("--limit-mm-per-prompt JSON", 'Images in a prompt. Default: {"image": 32}.')
    ] = None,
    mm_processor_kwargs: Annotated[
        str | None, _engine("--mm-processor-kwargs JSON", "Options of the model's image processor.")
    ] = None,
    max_model_len: Annotated[
        int | None, _engine("--max-model-len N", "The longest sequence, in tokens, or auto for what fits.")
    ] = None,
    gpu_memory_utilization: Annotated[
        float,
        _engine("--gpu-memory-utilization SHARE", "Of each GPU's memory; on the CPU, of available memory at most."),
    ] = 0.9,
    kv_cache_memory_bytes: Annotated[
        int | None, _engine("--kv-cache-memory-bytes SIZE", "Of each rank's KV cache, such as 2G.")
    ] = None,
    kv_cache_dtype: Annotated[
        str, _choice("Engine", "--kv-cache-dtype", "auto for the type of --dtype, or fp8 for one byte a value.")
    ] = "auto",
    max_num_seqs: Annotated[
        int | None, _engine("--max-num-seqs N", "Requests in a step. Default: 256, or 64 on the CPU.")
    ] = None,
    max_num_batched_tokens: Annotated[
        int | None, _engine("--max-num-batched-tokens N", "Tokens in a step. Default: 8192, or 512 on the CPU.")
    ] = None,
    enable_prefix_caching: Annotated[
        bool,
        _engine(
            "--enable-prefix-caching/--no-enable-prefix-caching",
            "Reuse the KV cache of shared prompt starts. On by default.",
        ),
    ] = True,
    async_scheduling: Annotated[
        bool | None,
        _engine(
            "--async-scheduling/--no-async-scheduling", "Plan a step while the last one runs. On by default on GPUs."
        ),
    ] = None,
    enable_speculative_decoding: Annotated[
        bool,
        _engine(
            "--enable-speculative-decoding/--no-enable-speculative-decoding",
            "Verify several drafted tokens in one step. On by default.",
        ),
    ] = True,
    speculative_config: Annotated[
        str | None, _engine("--speculative-config JSON", "Where drafts come from: ngram, a draft model, or mtp.")
    ] = None,
    enforce_eager: Annotated[bool, _engine("--enforce-eager", "Use no CUDA graphs.")] = False,
    disable_custom_all_reduce: Annotated[
        bool, _engine("--disable-custom-all-reduce", "Send every all-reduce through NCCL or gloo.")
    ] = False,
    load_format: Annotated[
        str, _choice("Engine", "--load-format", "auto, safetensors, or dummy for random weights.")
    ] = "auto",
    download_dir: Annotated[str | None, _engine("--download-dir DIR", "The hub cache to use.")] = None,
    revision: Annotated[str | None, _engine("--revision NAME", "A branch, tag or commit on the hub.")] = None,
    start_method: Annotated[
        str, _choice("Engine", "--start-method", "How ranks start: spawn, fork or forkserver.")
    ] = "spawn",
    share_gpus: Annotated[bool, _engine("--share-gpus", "Allow more ranks than GPUs. Slow; meant for tests.")] = False,
) -> None:
    """Serve a model with an OpenAI-compatible API.

    Flags are those of `vllm serve`. --config FILE reads them from YAML.
    """
    require_linux("`serve`")
    from dataclasses import fields

    from stallwatch.cli.wiring.serve import serve_alone, serve_watched
    from stallwatch.engine.config import EngineConfig, ServerConfig, export_api_keys
    from stallwatch.engine.errors import SetupError
    from stallwatch.watchdog.model.options import OptionError

    for parameter in watching.NAMES:
        source = context.get_parameter_source(parameter)
        if not watch and source and source.name == "COMMANDLINE":
            refuse(f"--{parameter.replace('_', '-')} is an option of the watchdog. Add --watch.")
    if not 0 <= port <= 65535:
        refuse(f"--port is {port}. Use 0 to 65535.")
    if _is_default(context, "host") and _is_in_container():
        remedy = "Add --host 0.0.0.0 to be reached from outside."
        typer.echo(f"stallwatch: Only {host} is bound, and this is a container. {remedy}", err=True)
    given: dict[str, Any] = context.params | {name: _json_object(name, context.params[name]) for name in _JSON_OPTIONS}
    given |= {name: _strings(name, given[name]) or getattr(ServerConfig, name) for name in _LIST_OPTIONS}
    try:
        given["engine"] = EngineConfig(**{field.name: given[field.name] for field in fields(EngineConfig)})
        given["served_model_names"] = tuple(served_model_name or ())
        config = ServerConfig(**{field.name: given[field.name] for field in fields(ServerConfig)})
        export_api_keys(api_key or ())
        require_engine(with_ray=config.engine.uses_ray)
        if not watch:
            serve_alone(config, host, port)
        acts_early = _is_default(context, "act_after")
        raise typer.Exit(serve_watched(config, host, port, watching.watch_options(context), acts_early))
    except (OptionError, SetupError) as error:
        refuse(error)


def _is_default(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "DEFAULT"


def _is_in_container() -> bool:
    marks = Path("/.dockerenv"), Path("/run/.containerenv")
    return "KUBERNETES_SERVICE_HOST" in os.environ or any(mark.exists() for mark in marks)


def _strings(name: str, values: list[str] | None) -> list[str]:
    """Each value is one string, or as in vLLM a JSON list of them."""
    try:
        return [str(item) for value in values or () for item in (json.loads(value) if value[:1] == "[" else [value])]
    except ValueError:
        refuse(f'--{name.replace("_", "-")} must be a JSON list. Write it like \'["a", "b"]\'.')


def _json_object(name: str, text: str | None) -> dict[str, Any] | None:
    try:
        parsed = None if text is None else json.loads(text)
    except ValueError:
        parsed = None
    if text is not None and not isinstance(parsed, dict):
        refuse(f"--{name.replace('_', '-')} must be a JSON object. Write it like '{{\"name\": 1}}'.")
    return parsed
