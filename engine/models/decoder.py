"""One rank's part of a decoder. `ModelSpec` makes it any of the native families."""

from __future__ import annotations

from torch import Tensor

from stallwatch.engine.distributed import Group
from stallwatch.engine.kernels.linear import Linear
from stallwatch.engine.model_config.cache_spec import cache_specs
from stallwatch.engine.model_config.slices import Shard
from stallwatch.engine.model_config.spec import AttentionSpec, ModelSpec
from stallwatch.engine.models.context import ForwardContext
from stallwatch.engine.models.embedding import Embedding
from stallwatch.engine.models.layer import Layer
from stallwatch.engine.models.norms import make_add_and_norm
from stallwatch.engine.models.per_layer_inputs import PerLayerInputs
from stallwatch.engine.models.rotary import Rotary
from stallwatch.engine.models.weights import Weights


class Decoder:
    def __init__(
        self, spec: ModelSpec, shard: Shard, group: Group, weights: Weights, vocabulary_of: Decoder | None = None
    ) -> None:
        """`vocabulary_of`: another decoder, whose embedding and LM head this one shares."""
        self.spec = spec
        self.shard = shard
        self.cache_specs = cache_specs(spec, shard)
        self.lora = weights.lora
        self._group = group
        embedding = vocabulary_of._embed.weight if vocabulary_of else weights.embedding("embedding")
        self.dtype, self.device = weights.dtype, embedding.device
        self._embed: Embedding = Embedding(embedding, shard.vocab, spec.embedding_scale, group, self.dtype)
        self._per_layer_inputs = PerLayerInputs(spec, shard, group, weights) if spec.per_layer_input_size else None
        self._positions = weights.tensor("positions") if "positions" in weights else None
        kinds = [(each.rope, each.head_dim) if isinstance(each, AttentionSpec) else (None, 0) for each in spec.mixers]
        self._rotaries = {
            kinds.index((rope, head_dim)): Rotary(rope, head_dim, spec.rotates_neighbours, self.dtype, self.device)
            for rope, head_dim in dict.fromkeys(kinds)
            if rope
        }
        self._rotary_of_layer = [kinds.index(kind) for kind in kinds]
        self._layers = [Layer(index, spec, shard, group, weights) for index in range(spec.num_layers)]
        self._norm = make_add_and_norm("norm", spec, weights)
        if vocabulary_of:
            self._head: Linear = vocabulary_of._head
        elif not spec.pooler:
            self._head = weights.head(tied_to=embedding if spec.tied_embeddings else None)

    def forward(self, token_ids: Tensor, context: ForwardContext) -> Tensor:
        """The tokens of all requests lie end to end: [tokens] to [tokens, hidden]."""
        if images := context.images:
            token_ids = token_ids.index_fill(0, images.tokens, images.vision.stand_in_token_id)
        x = self._inputs(token_ids, context)
        rotations = {key: rotary(context) for key, rotary in self._rotaries.items()}
        per_layer_inputs = self._per_layer_inputs(token_ids, x) if self._per_layer_inputs else None
        delta = None
        for index, (layer, key) in enumerate(zip(self._layers, self._rotary_of_layer, strict=True)):
            delta = layer(x, delta, rotations.get(key), per_layer_inputs, context)
            if images:
                images.add_after_layer(index, x)
        return self._norm(x, delta)

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] to [rows, vocabulary], the same on every rank."""
        logits = self._head(hidden)
        if self.spec.logit_scale != 1:
            logits = logits * self.spec.logit_scale
        if cap := self.spec.logit_cap:
            logits = (logits / cap).tanh() * cap
        return self._group.join_columns(logits, self.spec.vocab_size)

    def _inputs(self, token_ids: Tensor, context: ForwardContext) -> Tensor:
        """What the first layer gets."""
        x = self._embed(token_ids)
        if images := context.images:
            x[images.tokens] = images.features[:, 0]
        return x if self._positions is None else x + self._positions[context.positions]
