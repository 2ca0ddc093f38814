"""vLLM's CPU worker, with PyTorch in place of the CPU kernels that its makers' wheel lacks."""

import itertools

import torch
from torch.nn import functional
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule
from vllm import _cpu_ops
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import CompilationMode
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
from vllm.utils.torch_utils import _resolve_layer_name
from vllm.v1.worker.cpu_worker import CPUWorker


def store(key, value, key_cache, value_cache, slots, *unused, **options):
    """The caches are `[pages, heads, page size, head size]`, and padding has a negative slot."""
    real, size = (slots >= 0).nonzero()[:, 0], key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots[real] // size, :, slots[real] % size] = new[real]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **options):
    assert options["causal"] and options["sliding_window"] == -1 and not options["softcap"]
    assert options["alibi_slopes"] is None and options["s_aux"] is None
    starts = query_start_loc.tolist()
    for start, stop, length, pages in zip(starts, starts[1:], seq_lens.tolist(), block_table, strict=False):
        pages = pages[: -(-length // key_cache.shape[2])]
        keys, values = (cache[pages].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        seen = torch.ones(stop - start, length, dtype=torch.bool).tril(length - (stop - start))
        output[start:stop] = functional.scaled_dot_product_attention(
            query[start:stop].transpose(0, 1), keys, values, seen, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def gated_delta(mixed, b, a, output, name):
    """It keeps all the inputs of each sequence in place of its states, and runs Transformers' rule over them."""
    context = get_forward_context()
    if context.attn_metadata is None:
        return
    layer = context.no_compile_layers[_resolve_layer_name(name)]
    step, histories = context.attn_metadata[layer.prefix], vars(layer).setdefault("histories", {})
    starts, heads = step.non_spec_query_start_loc.tolist(), layer.num_v_heads
    for row, (start, stop) in enumerate(itertools.pairwise(starts)):
        state, new = int(step.non_spec_state_indices_tensor[row]), torch.cat([mixed, b, a], 1)[start:stop]
        continues = step.has_initial_state is None or step.has_initial_state[row]
        histories[state] = torch.cat([histories[state], new]) if continues else new
        x, beta, rate = histories[state].split([mixed.shape[1], heads, heads], 1)
        x = functional.silu(functional.conv1d(functional.pad(x.T, (3, 0)), layer.conv1d.weight, groups=x.shape[1])).T
        q, k, v = x[None].split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
        q, k = (
            y.unflatten(-1, (-1, layer.head_k_dim)).repeat_interleave(heads // layer.num_k_heads, 2) for y in (q, k)
        )
        decay = -layer.A_log.exp() * functional.softplus(rate + layer.dt_bias)
        inputs = q, k, v.unflatten(-1, (heads, -1)), decay[None], beta.sigmoid()[None]
        y, _ = torch_chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True)
        output[start:stop] = y[0, start - stop :]


gdn_attention.register_cpu_gdn_attention_ops = lambda: None
torch.ops.vllm.cpu_gdn_attention_core = gated_delta
torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.ops._C.static_scaled_fp8_quant = lambda out, x, scale, group: out.copy_((x.float() / scale).clamp(-448, 448))
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **options: torch.empty(0)
utils.check_cpu_sgl_kernel = lambda *sizes: False  # it would be asked for on some processors
_cpu_ops.cpu_attn_reshape_and_cache = store
_cpu_ops.cpu_attention_with_kv_cache = attend
RotaryEmbedding.forward_cpu = RotaryEmbedding.forward_native
FixFunctionalizationPass.__call__ = lambda self, graph: None  # it rewrites calls to the missing kernels


class Worker(CPUWorker):
    """Naming it in `--worker-cls` makes each of vLLM's workers import this file."""


class PiecewiseWorker(CPUWorker):
    """Compiles as on a GPU: with vLLM's own backend, which cuts the graph at each attention."""

    backend = "eager"

    def load_model(self, **options):
        self.compilation_config.mode = CompilationMode.VLLM_COMPILE
        self.compilation_config.splitting_ops = list(self.compilation_config._attention_ops)
        self.compilation_config.backend, self.compilation_config.compile_sizes = self.backend, []
        super().load_model(**options)


class InductorWorker(PiecewiseWorker):
    """Also compiles and caches the pieces, which is slow."""

    backend = "inductor"
