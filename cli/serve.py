"""`stallwatch serve`: its options."""

import json
from typing import Annotated, Any

import typer

from stallwatch.cli import watch_options as watching
from stallwatch.cli.errors import refuse

_JSON_OPTIONS = ("default_chat_template_kwargs", "override_generation_config", "hf_overrides")


def _server(text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Server", **more)


def _engine(text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Engine", **more)


def serve(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A hub id or a folder.", show_default=False)],
    watch: Annotated[
        bool,
        typer.Option(
            "--watch",
            help="Run under the watchdog. Each option below is also a STALLWATCH_* variable.",
            rich_help_panel="Watchdog",
        ),
    ] = False,
    stall_after: watching.StallAfter = None,
    act_after: watching.ActAfter = 180,
    ready_timeout: watching.ReadyTimeout = None,
    on_stall: watching.OnStall = "report",
    max_restarts: watching.MaxRestarts = None,
    on_report: watching.OnReport = None,
    report_dir: watching.ReportDir = None,
    then: watching.Then = None,
    host: Annotated[str, _server("The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _server("0 lets the system choose.", min=0, max=65535, metavar="PORT")] = 8000,
    served_model_name: Annotated[
        list[str] | None, _server("The model's name in the API. May be repeated.", metavar="NAME")
    ] = None,
    api_key: Annotated[
        list[str] | None,
        _server(
            "Clients must send it. May be repeated. Prefer STALLWATCH_API_KEY, which `ps` doesn't show.",
            metavar="KEY",
            envvar=["STALLWATCH_API_KEY", "VLLM_API_KEY"],
            show_envvar=False,
        ),
    ] = None,
    chat_template: Annotated[str | None, _server("A Jinja file, or the template itself.", metavar="FILE")] = None,
    default_chat_template_kwargs: Annotated[
        str | None, _server("Variables for the chat template. A request's own win.", metavar="JSON")
    ] = None,
    enable_auto_tool_choice: Annotated[
        bool, _server("Let the model decide whether to call tools.", "--enable-auto-tool-choice")
    ] = False,
    tool_call_parser: Annotated[str | None, _server("hermes, llama3_json or mistral.", metavar="NAME")] = None,
    reasoning_parser: Annotated[str | None, _server("deepseek_r1 or qwen3: think tags.", metavar="NAME")] = None,
    generation_config: Annotated[
        str, _server("Sampling defaults: auto for the model's own, vllm for neutral ones.", metavar="NAME")
    ] = "auto",
    override_generation_config: Annotated[str | None, _server("Sampling defaults of yours.", metavar="JSON")] = None,
    max_logprobs: Annotated[int, _server("The most top logprobs that a request may ask for.")] = 20,
    max_num_queued_reqs: Annotated[int, _server("Sequences running or waiting; more get 429.")] = 1024,
    max_body_bytes: Annotated[int, _server("A larger request gets 413.")] = 8 << 20,
    shutdown_timeout: Annotated[
        float, _server("How long open requests may go on after SIGTERM.", metavar="SECONDS")
    ] = 3,
    tensor_parallel_size: Annotated[int, _engine("How many ranks.", "--tensor-parallel-size", "-tp")] = 1,
    distributed_executor_backend: Annotated[
        str, _engine("mp for processes on this host, or ray for a Ray cluster.", metavar="NAME")
    ] = "mp",
    device: Annotated[str, _engine("auto, cuda or cpu.")] = "auto",
    dtype: Annotated[str, _engine("auto, bfloat16, float16 (half) or float32 (float).")] = "auto",
    quantization: Annotated[
        str | None, _engine("fp8 rounds the weights. An FP8 checkpoint needs no flag.", "--quantization", "-q")
    ] = None,
    model_impl: Annotated[str, _engine("auto, vllm for our own decoder only, or transformers.")] = "auto",
    attention_backend: Annotated[str, _engine("On GPUs: auto, TRITON_ATTN or TORCH_SDPA.")] = "auto",
    seed: Annotated[int | None, _engine("Makes the seeds of requests that bring none.")] = None,
    hf_overrides: Annotated[str | None, _engine("Changes to the model's config.json.", metavar="JSON")] = None,
    max_model_len: Annotated[int | None, _engine("The longest sequence, in tokens.")] = None,
    gpu_memory_utilization: Annotated[
        float, _engine("The share of GPU memory to use; on the CPU, of available memory at most.")
    ] = 0.9,
    kv_cache_memory_bytes: Annotated[int | None, _engine("The size of each rank's KV cache.")] = None,
    max_num_seqs: Annotated[int | None, _engine("Requests in a step; 256 on GPUs, 64 on the CPU.")] = None,
    max_num_batched_tokens: Annotated[int | None, _engine("Tokens in a step; 8192 on GPUs, 512 on the CPU.")] = None,
    enable_prefix_caching: Annotated[bool, _engine("Reuse the KV cache of shared prompt starts.")] = True,
    async_scheduling: Annotated[
        bool | None, _engine("Plan a step while the last one runs. On by default on GPUs.")
    ] = None,
    enforce_eager: Annotated[bool, _engine("Use no CUDA graphs.", "--enforce-eager")] = False,
    load_format: Annotated[str, _engine("auto, safetensors, or dummy for random weights.")] = "auto",
    download_dir: Annotated[str | None, _engine("The hub cache to use.", metavar="DIR")] = None,
    revision: Annotated[str | None, _engine("A branch, tag or commit on the hub.")] = None,
    start_method: Annotated[str, _engine("How ranks start: spawn, fork or forkserver.")] = "spawn",
    share_gpus: Annotated[bool, _engine("Allow more ranks than GPUs. Slow; meant for tests.", "--share-gpus")] = False,
) -> None:
    """Serve a model with an OpenAI-compatible API. Flags are spelt as `vllm serve` spells them."""
    from dataclasses import fields

    from stallwatch.cli.requirements import require_engine
    from stallwatch.cli.wiring.serve import serve_alone, serve_watched
    from stallwatch.engine.config import EngineConfig, ServerConfig, export_api_keys
    from stallwatch.engine.errors import SetupError
    from stallwatch.watchdog.options import OptionError

    for name in watching.NAMES:
        source = context.get_parameter_source(name)
        if not watch and source and source.name == "COMMANDLINE":
            refuse(f"--{name.replace('_', '-')} is an option of the watchdog. Add --watch.")
    given: dict[str, Any] = context.params | {name: _json_object(name, context.params[name]) for name in _JSON_OPTIONS}
    try:
        given["engine"] = EngineConfig(**{field.name: given[field.name] for field in fields(EngineConfig)})
        given["served_model_names"] = tuple(served_model_name or ())
        config = ServerConfig(**{field.name: given[field.name] for field in fields(ServerConfig)})
        export_api_keys(api_key or ())
        require_engine(with_ray=config.engine.uses_ray)
        if not watch:
            serve_alone(config, host, port)
        raise typer.Exit(serve_watched(config, host, port, watching.watch_options(context)))
    except (OptionError, SetupError) as error:
        refuse(error)


def _json_object(name: str, text: str | None) -> dict[str, Any] | None:
    try:
        parsed = None if text is None else json.loads(text)
    except ValueError:
        parsed = None
    if text is not None and not isinstance(parsed, dict):
        refuse(f"--{name.replace('_', '-')} must be a JSON object. Write it like '{{\"name\": 1}}'.")
    return parsed
