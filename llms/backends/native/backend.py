"""Runs a decoder on a CPU. At load its layers are written down as a list of stages, and a step runs that list.

A *row* is one token's activations, so a step has as many rows as tokens.
"""

import array
import itertools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from configs.settings import Settings
from llms.backends import resources
from llms.backends.base import Backend, Output, Span, given_embeddings
from llms.backends.decoder import Attention, FeedForward, Rotary
from llms.backends.native.arrays import HOST, HostArrays
from llms.backends.native.delta_nets import DeltaNets
from llms.backends.native.kernels import attention, linear, routing
from llms.backends.native.kernels.functions import Activation
from llms.backends.native.kernels.linear import Combine
from llms.backends.native.kernels.processor import LANES
from llms.backends.native.memory import Activations, Arena, RotaryTable, address, keep_in_memory, padded
from llms.backends.native.packed import PackedDecoder, PackedLayer, PackedNorm
from llms.backends.native.pool import Pool
from llms.backends.native.post_norms import PostNormWriter
from llms.backends.native.precisions import Precision
from llms.backends.native.stages import MixtureWriter, MLPWriter, StageWriter


class NativeBackend(Backend):
    name = "native"
    page_size = LANES
    # Enough rows to keep the arithmetic busy, and few enough that a new keystroke soon gets its turn.
    # No more will do, since all of an expert's rows go into one unit.
    step_tokens = linear.ROWS_PER_UNIT
    cheap_tokens = 12
    _owns_pool = True

    def __init__(self, decoder: PackedDecoder, precision: Precision, settings: Settings) -> None:
        super().__init__()
        self.shape = shape = decoder.shape
        self.embedding_width = None if decoder.layer_embeddings else shape.width  # those need the tokens
        self.precision, self._cache_type = precision.name, precision.cache_type
        self.threads = settings.threads or resources.default_threads()
        self._arena, self._decoder, self.weight_bytes = Arena(), decoder, decoder.weight_bytes
        self.delta_nets = DeltaNets(self._arena, decoder.layers, self.step_tokens)
        self._allocate_cache(settings)
        for matrix in decoder.matrices if decoder.is_mapped else ():
            keep_in_memory(matrix.panels)
        mixers = {layer.mixer for layer in decoder.layers if isinstance(layer.mixer, Attention)}
        feed_forwards = {layer.feed_forward for layer in decoder.layers}
        mixtures = [each.mixture for each in feed_forwards if each.mixture]
        self._allocate_activations(mixers)

        widest = max(shape.width, self._attended.blocks * LANES, *(each.width for each in feed_forwards))
        widest = max(widest, shape.layer_input_width, *(each.shared_width for each in feed_forwards))
        most_rows = self.step_tokens * max((mixture.chosen for mixture in mixtures), default=1)
        self._writer = StageWriter(self._arena, self.threads, most_rows, widest)
        self._mlp_writers = {each: self._mlp_writer(each) for each in feed_forwards}
        self._rotary_tables: dict[Rotary | None, RotaryTable] = {}
        self._post_norms = PostNormWriter(self._arena, self._writer, decoder, self.step_tokens, self._residual)
        self._post_norms.add_layer_embeddings()
        self._last_remembering = max(i for i, layer in enumerate(decoder.layers) if layer.has_cache or layer.delta)
        if decoder.mtp:  # it needs every token's final hidden state
            self._last_remembering = len(decoder.layers)
        for index, layer in enumerate(decoder.layers):
            self._add_layer(index, layer)
        self._normalise(decoder.final_norm)
        if decoder.mtp:
            self._stages_for_all_rows = self._writer.finish()
        self._writer.linear(decoder.head, self._normed, self._logits)
        if shape.logit_cap:
            self._writer.cap_logits(self._logits, shape.logit_cap)
        self._stages_for_wanted_rows = self._writer.finish()

        scratch = max(
            linear.scratch_bytes(padded(widest)),
            self.delta_nets.scratch_bytes,
            *(attention.scratch_bytes(padded(mixer.head_size) // LANES, self.context_length) for mixer in mixers),
            *(routing.scratch_bytes(mixture.experts) for mixture in mixtures),
        )
        self._pool = Pool(self.threads, scratch)

    def _allocate_cache(self, settings: Settings) -> None:
        sizes = [
            layer.mixer.key_heads * 2 * padded(layer.mixer.head_size) * LANES if layer.has_cache else 0
            for layer in self._decoder.layers
        ]
        windows = [layer.mixer.window if isinstance(layer.mixer, Attention) else None for layer in self._decoder.layers]
        self.window, item_bytes = max(filter(None, windows), default=0), np.dtype(self._cache_type).itemsize
        page_bytes, sliding_bytes = (sum(each) * item_bytes for each in (sizes, itertools.compress(sizes, windows)))
        page_bytes += LANES * self.shape.width * item_bytes if self._decoder.mtp else 0
        spare_memory = resources.available_memory() - (self.weight_bytes if self._decoder.is_mapped else 0)
        state_bytes = self.delta_nets.state_bytes
        self.size_cache(settings, self.shape.context_length, page_bytes, spare_memory, None, state_bytes, sliding_bytes)
        self.delta_nets.allocate(self.state_count)
        self._has_window_pages = [bool(window and self.window_page_count) for window in windows]
        counts = (self.window_page_count if each else self.page_count for each in self._has_window_pages)
        self.cache = [self._arena.zeros(shape, self._cache_type) for shape in zip(counts, sizes, strict=True)]
        """The KV cache, as [layer][page or window page]."""
        hidden_shape = (self.page_count, LANES, self.shape.width)
        self.hidden_states = self._arena.zeros(hidden_shape, self._cache_type) if self._decoder.mtp else None
        """For an MTP head, as [page][slot][feature]."""
        self._window_pages = np.arange(self.page_count) % self.window_page_count if self.window_page_count else None
        """Each page's. Where the engine has given it none, the number only has to be within the cache."""

    def _allocate_activations(self, mixers: Collection[Attention]) -> None:
        """Layers share them, so each is as wide as any layer needs."""
        arena, shape, rows = self._arena, self.shape, self.step_tokens
        self._residual, self._normed = (Activations(arena, rows, shape.width) for _ in range(2))
        projected = max((mixer.heads + 2 * mixer.key_heads) * padded(mixer.head_size) for mixer in mixers)
        self._projected = Activations(arena, rows, projected)
        attended = max(layer.mixer.heads * padded(layer.mixer.head_size) for layer in self._decoder.layers)
        self._attended = Activations(arena, rows, attended)
        self._logits = arena.zeros((rows, padded(shape.vocab_size)))
        self._positions, self._table_addresses, self._window_table_addresses = arena.zeros((3, rows), np.intp)

    def _mlp_writer(self, feed_forward: FeedForward) -> MLPWriter:
        if feed_forward.mixture:
            return MixtureWriter(self._arena, self._writer, feed_forward, self.step_tokens, self.shape.width)
        return MLPWriter(self._arena, self._writer, feed_forward, self.step_tokens)

    def _add_layer(self, index: int, layer: PackedLayer) -> None:
        self._normalise(layer.attention_norm)
        if isinstance(layer.mixer, Attention):
            self._add_attention(index, layer, layer.mixer)
        else:
            self.delta_nets.add(self._writer, layer, self._normed, self._attended, self.shape.epsilon)
        if layer.output_gate:
            activation = Activation.SILU if layer.delta else Activation.SIGMOID
            self._writer.linear(layer.output_gate, self._normed, self._attended, activation, Combine.MULTIPLY)
        if layer.post_norms:
            self._post_norms.finish_layer(index, layer, self._attended, self._mlp_writers[layer.feed_forward])
            return
        self._writer.linear(layer.output, self._attended, self._residual, combine=Combine.ADD)
        if layer.delta and index == self._last_remembering:
            self._stages_for_all_rows = self._writer.finish()

        if layer.mlp_norm:
            self._normalise(layer.mlp_norm)
        self._mlp_writers[layer.feed_forward].add(layer, self._normed, self._residual)

    def _add_attention(self, index: int, layer: PackedLayer, mixer: Attention) -> None:
        shape, writer = self.shape, self._writer
        if (rotary := self._rotary_tables.get(mixer.rotary)) is None:
            amplitude = mixer.rotary.amplitude if mixer.rotary else 1.0
            rotary = RotaryTable(self._arena, layer.rotary_frequencies, amplitude, self.context_length)
            self._rotary_tables[mixer.rotary] = rotary
        arguments = self._arena.record(
            attention.ATTENTION,
            projected=self._projected.address,
            target=self._attended.address,
            positions=address(self._positions),
            page_tables=address(
                self._window_table_addresses if self._has_window_pages[index] else self._table_addresses
            ),
            cache=address(self.cache[index if mixer.shares_cache_of is None else mixer.shares_cache_of]),
            rotary=address(rotary.values),
            rotary_blocks=rotary.values.shape[1],
            heads=mixer.heads,
            key_heads=mixer.key_heads,
            head_blocks=padded(mixer.head_size) // LANES,
            window=mixer.window or self.context_length,
            scale=layer.score_scale,
            sinks=0 if layer.sinks is None else address(layer.sinks),
        )
        first_block = 0
        for projection in layer.projections:
            writer.linear(projection, self._normed, self._projected, first_block=first_block)
            first_block += projection.blocks
        if layer.head_norms:
            writer.normalise_heads(layer.head_norms, self._projected, mixer.head_size, shape.epsilon)
        if layer.has_cache:
            writer.write_cache(arguments, self._cache_type)
        if index == self._last_remembering:
            # Later tokens need only this layer's keys and values, so the rest runs just where logits are wanted.
            self._stages_for_all_rows = writer.finish()
        writer.attend(arguments, self._cache_type)

    def _normalise(self, norm: PackedNorm) -> None:
        self._writer.normalise(norm, self._residual, self._normed, self.shape.norm == "layer", self.shape.epsilon)

    def forward(self, spans: Sequence[Span]) -> Output:
        tables = array.array("q")
        tokens: list[int] = []
        positions: list[int] = []
        table_starts: list[int] = []
        wanted: list[int] = []
        for span in spans:
            stop = span.position + len(span.tokens)
            if stop > self.context_length or stop > len(span.pages) * LANES:  # kernels check no bounds
                raise ValueError("A span reaches past its pages or the context.")
            tokens += span.tokens
            positions += range(span.position, stop)
            table_starts += [len(tables)] * len(span.tokens)
            tables.extend(span.pages)
            wanted += range(len(tokens) - span.wanted, len(tokens))
        rows = len(tokens)
        self._positions[:rows] = positions
        self._table_addresses[:rows] = tables.buffer_info()[0] + tables.itemsize * np.array(table_starts)
        if self._window_pages is not None:
            window_tables = self._window_pages[np.asarray(tables)]
            self._window_table_addresses[:rows] = address(window_tables) + tables.itemsize * np.array(table_starts)
        for table in self._rotary_tables.values():
            table.reach(max(positions))
        if self.state_count:
            self.delta_nets.begin_step(spans, self._pool)
        self._residual.write(self._embed(tokens, spans))
        self._post_norms.embed(tokens)
        self._pool.run(self._stages_for_all_rows, rows)
        if self.hidden_states is not None:
            places, slots = np.divmod(positions, LANES)
            pages = [tables[start + place] for start, place in zip(table_starts, places.tolist(), strict=True)]
            self.hidden_states[pages, slots] = self._normed.read(rows)[:, : self.shape.width]

        if 0 < len(wanted) < rows:
            for activations in (self._residual, self._normed, self._projected, self._post_norms.layer_inputs):
                activations.keep(rows, wanted)
            for per_row in (self._positions, self._table_addresses, self._window_table_addresses):
                per_row[: len(wanted)] = per_row[wanted]
        if wanted:
            self._pool.run(self._stages_for_wanted_rows, len(wanted))
        logits = self._logits[: len(wanted), : self.shape.vocab_size]
        if wanted and any(span.wants_hidden for span in spans):
            return Output(logits, self._normed.read(len(wanted))[:, : self.shape.width])
        return Output(logits)

    def arrays_for(self, logits: np.ndarray) -> HostArrays:
        return HOST

    def _embed(self, tokens: list[int], spans: Sequence[Span]) -> np.ndarray:
        decoder = self._decoder
        rows = decoder.embedding.rows(np.array(tokens)) * np.float32(decoder.embedding_scale)
        for first, embeddings in given_embeddings(spans):
            rows[first : first + len(embeddings)] = embeddings
        if decoder.position_embedding:
            rows += decoder.position_embedding.rows(self._positions[: len(tokens)])
        return rows

    def copy_page(self, source: int, target: int) -> None:
        for original, copy in zip(self.parts_of_page(source), self.parts_of_page(target), strict=True):
            copy[:] = original

    def parts_of_page(self, page: int) -> list[np.ndarray]:
        """A view of each layer's."""
        window_page = page if self._window_pages is None else self._window_pages[page]
        parts = [
            layer[window_page if each else page] for layer, each in zip(self.cache, self._has_window_pages, strict=True)
        ]
        return parts if self.hidden_states is None else [*parts, self.hidden_states[page]]

    def give_window_page(self, page: int, window_page: int) -> None:
        assert self._window_pages is not None
        self._window_pages[page] = window_page

    def keep_drafted(self, state: int, count: int) -> None:
        self.delta_nets.keep_drafted(state, count)

    def share_threads(self, pools: dict[int, Any]) -> None:
        own, self._pool = self._pool, pools.setdefault(self.threads, self._pool)
        self._owns_pool = False
        if own is not self._pool:
            self._pool.reserve(own.scratch_bytes)
            own.close()

    def lend_threads(self, other: Backend) -> None:
        other.share_threads({self.threads: self._pool})

    def close(self) -> None:
        if self._owns_pool:
            self._pool.close()
