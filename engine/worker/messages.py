"""The messages between the API server and the ranks, and the socket that carries them.

    API server                rank
    RankPlacement             Hello
    Join                      Capabilities
    AllCapabilities, Load     Loaded
    Proceed                   CacheSize
    CacheSize                 Ready
    EngineRequest ...         Outputs ...

The API server answers once every rank has reported. So a slow rank keeps the others waiting here, asleep and
without a time limit, and never inside a collective, which would spin and then time out.
"""

from __future__ import annotations

import socket
from multiprocessing.connection import Connection
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from stallwatch.engine.config import EngineConfig
from stallwatch.engine.loading.checkpoint import TensorLocation
from stallwatch.engine.model_config.spec import ModelSpec, TransformersSpec
from stallwatch.engine.model_config.speculation import Speculation
from stallwatch.engine.scheduler.plan import EngineRequest, Output, Resumption, SchedulerStats, StepPlan


class RankPlacement(Struct, tag=True):
    """A rank's position among those on its host."""

    local_rank: int
    num_local: int
    store_address: str | None = None
    """Rank 0's address, if the ranks span hosts."""


class Hello(Struct, tag=True):
    """Rank 0's says where the ranks meet."""

    store_path: str = ""
    """A file's, or else the prefix of the keys at `store_port`."""
    ras_port: int = 0
    store_port: int = 0


class Join(Struct, tag=True):
    config: EngineConfig
    spec: ModelSpec | TransformersSpec
    host: Hello
    speculation: Speculation = Speculation()


class Capabilities(Struct, tag=True):
    """What a rank's device can do. Ranks reduce each other's tensors, so all must keep to what all can do."""

    name: str
    has_bfloat16: bool
    compute_capability: tuple[int, int] | None = None
    """None for a CPU."""
    triton_obstacle: str | None = None
    c_obstacle: str | None = None
    """Why the CPU's C kernels can't run, if they are wanted and can't."""


class AllCapabilities(Struct, tag=True):
    by_rank: list[Capabilities]


class Load(Struct, tag=True):
    files: dict[str, TensorLocation] | None


class Loaded(Struct, tag=True):
    vocab_size: int
    max_len: int


class CacheSize(Struct, frozen=True, tag=True):
    """What a rank has room for, and then what all ranks allocate. Each count of pages includes the scratch page."""

    num_pages: int
    num_window_pages: int
    max_num_seqs: int
    """Below the option if their recurrent states wouldn't fit."""
    num_cached_states: int = 0
    """Further recurrent states, for the prefix cache."""

    @property
    def num_states(self) -> int:
        """The running requests', then the padding's, then the prefix cache's."""
        return self.max_num_seqs + 1 + self.num_cached_states


class Proceed(Struct, tag=True):
    cache_size: CacheSize | None = None
    """That of earlier ranks with the same settings. It needn't be measured again."""


class Ready(Struct, tag=True):
    hardware: str
    caches_prefixes: bool
    max_num_seqs: int
    """As asked for, or the device's default."""
    token_budget: int


class Sibling(Struct):
    """A further request like the one before it, whose `logit_bias`, stop tokens and mask it shares."""

    request_id: int
    prompt: list[int] | None
    """None: the same."""
    max_tokens: int
    seed: int
    min_length: int
    resumption: Resumption | None = None

    @classmethod
    def of(cls, request: EngineRequest, previous: EngineRequest) -> Sibling:
        prompt = None if request.prompt is previous.prompt else request.prompt
        params = request.sampling.logits_params
        min_length = params.min_length if params else 0
        return cls(
            request.request_id, prompt, request.max_tokens, request.sampling.seed, min_length, request.resumption
        )

    def after(self, previous: EngineRequest) -> EngineRequest:
        params = previous.sampling.logits_params
        params = params and replace(params, min_length=self.min_length)
        return replace(
            previous,
            request_id=self.request_id,
            prompt=self.prompt or previous.prompt,
            max_tokens=self.max_tokens,
            sampling=replace(previous.sampling, seed=self.seed, logits_params=params),
            resumption=self.resumption,
        )


class Requests(Struct, tag=True):
    """The requests of one API call. They arrive in one message, so that the scheduler sees what their prompts share."""

    first: EngineRequest
    siblings: list[Sibling]

    def unpacked(self) -> list[EngineRequest]:
        requests = [self.first]
        for sibling in self.siblings:
            requests.append(sibling.after(requests[-1]))
        return requests


class Abort(Struct, tag=True):
    request_id: int


class GrammarMask(Struct, tag=True):
    """The tokens that may come next in a request that follows a grammar."""

    request_id: int
    mask: bytes
    draft_masks: list[bytes] = []
    """Those after each token of its last output's draft, as far as the grammar allows that."""


class ForgetAdapter(Struct, tag=True):
    """No further request will name it."""

    adapter_id: int


class Outputs(Struct, tag=True):
    items: list[Output]
    stats: SchedulerStats


class Failed(Struct, tag=True):
    message: str
    traceback: str | None
    """None for a `SetupError`, whose message says it all."""


_Rendezvous = RankPlacement | Hello | Join | Capabilities | AllCapabilities
_StartUp = Load | Loaded | Proceed | CacheSize | Ready
_Orders = Requests | GrammarMask | Abort | ForgetAdapter
Message = _Rendezvous | _StartUp | _Orders | StepPlan | Outputs | Failed
Expected = TypeVar("Expected")
_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def listen_on(address: str) -> socket.socket:
    return socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)


class Channel:
    """Raises EOFError or OSError once the other end is gone."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def send(self, message: Message) -> None:
        self.connection.send_bytes(msgspec.msgpack.encode(message))

    def receive(self) -> Message:
        return _decoder.decode(self.connection.recv_bytes())

    def expect(self, kind: type[Expected]) -> Expected:
        message = self.receive()
        assert isinstance(message, kind), f"expected {kind.__name__}, got {type(message).__name__}"
        return message

    def receive_all(self, wait: bool) -> list[Message]:
        messages = [self.receive()] if wait else []
        while self.connection.poll():
            messages.append(self.receive())
        return messages
