"""DETR's transformer and heads (Carion et al., 2020), for inference, with the hub's parameter names."""

import math
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F


@dataclass(frozen=True)
class TransformerConfig:
    """The transformer's dimensions, named as in a model's `config.json`."""

    d_model: int
    num_queries: int
    encoder_layers: int
    encoder_attention_heads: int
    encoder_ffn_dim: int
    decoder_layers: int
    decoder_attention_heads: int
    decoder_ffn_dim: int


class Attention(nn.Module):
    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(width, width) for _ in range(4))

    def fuse_projections(self, names: str, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Concatenate the projections in `names`, a subset of "qkv".

        Return the weight, and a per-token bias that includes the projected `positions`.
        """
        projections = [getattr(self, f"{name}_proj") for name in names]
        biases = [projection(positions * (projection is not self.v_proj)) for projection in projections]
        return torch.cat([projection.weight for projection in projections]), torch.cat(biases, -1)


class EncoderLayer(nn.Module):
    def __init__(self, width: int, head_count: int, hidden_width: int) -> None:
        super().__init__()
        self.self_attn, self.self_attn_layer_norm = Attention(width, head_count), nn.LayerNorm(width)
        self.fc1, self.fc2 = nn.Linear(width, hidden_width), nn.Linear(hidden_width, width)
        self.final_layer_norm = nn.LayerNorm(width)

    def build_sublayers(self, positions: Tensor) -> list["_Sublayer"]:
        attention = self.self_attn
        projection = attention.fuse_projections("qkv", positions)
        return [
            _Sublayer(*projection, attention.head_count, attention.out_proj, self.self_attn_layer_norm),
            _Sublayer(self.fc1.weight, self.fc1.bias, 0, self.fc2, self.final_layer_norm),
        ]


class DecoderLayer(EncoderLayer):
    def __init__(self, width: int, head_count: int, hidden_width: int) -> None:
        super().__init__(width, head_count, hidden_width)
        self.encoder_attn, self.encoder_attn_layer_norm = Attention(width, head_count), nn.LayerNorm(width)

    def build_sublayers(self, positions: Tensor) -> list["_Sublayer"]:
        self_attention, feed_forward = super().build_sublayers(positions)
        attention = self.encoder_attn
        projection = attention.fuse_projections("q", positions)
        cross_attention = _Sublayer(
            *projection, attention.head_count, attention.out_proj, self.encoder_attn_layer_norm
        )
        return [self_attention, cross_attention, feed_forward]


class _Sublayer:
    """`norm(tokens + out(inner(tokens)))`: `inner` is an attention, or a hidden layer if `head_count` is 0.

    Kernel launches, not arithmetic, dominate the latency. So the input tokens already include the bias of
    `out`, which lets its product accumulate into them in place, and the bias of `inner` compensates for it.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor, head_count: int, out: nn.Linear, norm: nn.LayerNorm
    ) -> None:
        self.output_bias = out.bias
        self._weight, self._bias, self._head_count = weight.T, bias - weight @ out.bias, head_count
        self._out, self._norm = out.weight.T, norm
        self._norm_bias: Tensor = norm.bias

    def fold_next_bias(self, next_sublayer: "_Sublayer") -> None:
        self._norm_bias = self._norm.bias + next_sublayer.output_bias

    def __call__(self, tokens: Tensor, *keys_and_values: Tensor) -> Tensor:
        """Apply the sublayer to `tokens`, `[camera, token, width]`, which it overwrites."""
        rows, width = tokens.flatten(0, 1), tokens.shape[-1]
        if self._head_count:
            projections = (*(tokens @ self._weight).add_(self._bias).split(width, -1), *keys_and_values)
            query, key, value = (
                projection.unflatten(-1, (self._head_count, -1)).transpose(1, 2) for projection in projections
            )
            inner = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).reshape(-1, width)
        else:
            inner = torch._addmm_activation(self._bias, rows, self._weight)  # with a ReLU
        rows.addmm_(inner, self._out)
        return F.layer_norm(rows, (width,), self._norm.weight, self._norm_bias, self._norm.eps).view_as(
            tokens
        )


@dataclass(frozen=True, eq=False)
class PositionalWeights:
    """The transformer's weights, with the positions of one size of feature map folded in."""

    input_bias: Tensor
    encoder: list[_Sublayer]
    image_weight: Tensor  # projects to the keys and values of all decoder layers
    image_bias: Tensor
    initial_tokens: Tensor  # after the decoder's first attention, which does not depend on the image
    decoder: list[_Sublayer]


class DetrTransformer(nn.Module):
    def __init__(self, config: TransformerConfig, channel_count: int, label_count: int) -> None:
        super().__init__()
        width = config.d_model
        self.input_projection = nn.Linear(channel_count, width)
        # Random initialization on the meta device would import torch's compiler, which takes over a second.
        queries = torch.randn(config.num_queries, width, device="cpu")
        self.query_position_embeddings = nn.Embedding.from_pretrained(queries, freeze=False)
        self.encoder = [
            EncoderLayer(width, config.encoder_attention_heads, config.encoder_ffn_dim)
            for _ in range(config.encoder_layers)
        ]
        self.decoder = [
            DecoderLayer(width, config.decoder_attention_heads, config.decoder_ffn_dim)
            for _ in range(config.decoder_layers)
        ]
        self.encoder_layers, self.decoder_layers = nn.ModuleList(self.encoder), nn.ModuleList(self.decoder)
        self.decoder_layernorm = nn.LayerNorm(width)
        self.class_labels_classifier = nn.Linear(width, label_count + 1)
        self.bbox_predictor_layers = nn.ModuleList(nn.Linear(width, size) for size in (width, width, 4))

    @torch.no_grad()
    def build_positional_weights(self, rows: int, columns: int) -> PositionalWeights:
        """Precompute the weights that `forward` needs for feature maps of `rows` by `columns`."""
        embedding, queries = (
            self._compute_sine_embedding(rows, columns),
            self.query_position_embeddings.weight,
        )
        encoder = [sublayer for layer in self.encoder for sublayer in layer.build_sublayers(embedding)]
        decoder = [sublayer for layer in self.decoder for sublayer in layer.build_sublayers(queries)]
        for sublayer, next_sublayer in (*pairwise(encoder), *pairwise(decoder)):
            sublayer.fold_next_bias(next_sublayer)
        weights, biases = zip(
            *(layer.encoder_attn.fuse_projections("kv", embedding) for layer in self.decoder), strict=True
        )
        initial_tokens = decoder[0](decoder[0].output_bias.repeat(1, len(queries), 1))
        input_bias = self.input_projection.bias + encoder[0].output_bias
        return PositionalWeights(
            input_bias, encoder, torch.cat(weights), torch.cat(biases, -1), initial_tokens, decoder[1:]
        )

    def _compute_sine_embedding(self, rows: int, columns: int) -> Tensor:
        """Return the sine position embedding of a feature map, `[row * column, width]`."""
        weight = self.input_projection.weight
        pair_count = len(weight) // 4
        frequencies = 10000 ** (-torch.arange(pair_count) / pair_count)

        def embed_axis(count: int) -> Tensor:
            angles = (torch.arange(1, count + 1) * (2 * math.pi / count))[:, None] * frequencies
            return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)

        row_embedding, column_embedding = torch.broadcast_tensors(
            embed_axis(rows)[:, None], embed_axis(columns)[None]
        )
        return torch.cat([row_embedding, column_embedding], -1).flatten(0, 1).to(weight)

    @torch.no_grad()
    def forward(self, features: Tensor, weights: PositionalWeights) -> tuple[Tensor, Tensor]:
        """Return probabilities `[camera, query, label]` and boxes.

        `features` is `[camera, channel, row, column]`. Boxes are `[camera, query, 4]`: centre x, centre y,
        width and height, as fractions of the image size.
        """
        image = F.linear(
            features.flatten(2).transpose(1, 2), self.input_projection.weight, weights.input_bias
        )
        for sublayer in weights.encoder:
            image = sublayer(image)
        keys_and_values = (
            F.linear(image, weights.image_weight).add_(weights.image_bias).split(image.shape[-1], -1)
        )
        tokens = weights.initial_tokens.repeat(len(image), 1, 1)
        for index, sublayer in enumerate(weights.decoder):
            layer, step = divmod(index, 3)  # cross-attention, feed-forward, next layer's self-attention
            tokens = (
                sublayer(tokens) if step else sublayer(tokens, *keys_and_values[2 * layer : 2 * layer + 2])
            )
        tokens = self.decoder_layernorm(tokens)
        first, second, last = self.bbox_predictor_layers
        boxes = last(second(first(tokens).relu_()).relu_()).float().sigmoid()
        return self.class_labels_classifier(tokens).float().softmax(-1)[..., :-1], boxes
