import os
import re
import subprocess
import sys
import threading
from unittest import mock

import llvmlite.binding
import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from llms import LLM
from llms.backends.decoder import Linear
from llms.backends.native import formats, pool, precisions
from llms.backends.native.arrays import HOST, Logits
from llms.backends.native.kernels import compiler, linear, processor
from llms.backends.native.kernels.block_tiles import Code
from llms.backends.native.kernels.dispatch import STAGE
from llms.backends.native.kernels.functions import Activation
from llms.backends.native.kernels.scalings import Scaling
from llms.backends.native.memory import Activations, Arena, padded
from llms.backends.native.packing import Part, pack
from llms.backends.native.pool import Pool
from llms.backends.native.stages import StageWriter
from llms.store import mxfp4
from llms.store.blocks import BlockMatrix
from tests.support import PROJECT, checkpoints, quantised
from tests.support.checkpoints import IDS
from tests.support.engines import all_logits
from tests.support.waiting import wait_until

AVX2 = "+avx,+avx2,+fma,+f16c"
ACTIVATIONS = {
    Activation.NONE: lambda x: x,
    Activation.RELU: torch.relu,
    Activation.SILU: torch.nn.functional.silu,
    Activation.GELU: torch.nn.functional.gelu,
    Activation.GELU_TANH: lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
}


def run_linear(x, layer, precision, activation=Activation.NONE, threads=2):
    arena = Arena()
    source, target = Activations(arena, len(x), x.shape[1]), Activations(arena, len(x), len(layer.weight))
    writer = StageWriter(arena, threads, len(x), x.shape[1])
    weight_format = precisions.named(precision).plain if isinstance(precision, str) else precision
    writer.linear(pack(arena, [[Part(layer, weight_format)]]), source, target, activation)
    source.write(x.numpy())
    pool = Pool(threads, linear.scratch_bytes(padded(x.shape[1])))
    pool.run(writer.finish(), len(x))
    pool.close()
    return torch.from_numpy(target.read(len(x)))[:, : len(layer.weight)]


@given(st.integers(1, 210), st.integers(1, 130), st.integers(1, 130), st.sampled_from(["float32", "float16", "int8"]))
def test_linear_layer_of_any_size_matches_torch_and_its_own_single_rows(count, inputs, outputs, precision):
    torch.manual_seed(count)
    x, layer = torch.randn(count, inputs), Linear(torch.randn(outputs, inputs) / inputs**0.5, torch.randn(outputs))
    result = run_linear(x, layer, precision)
    tolerance = {"float32": 1e-5, "float16": 3e-3, "int8": 4e-2}[precision]
    torch.testing.assert_close(result, x @ layer.weight.T + layer.bias, atol=tolerance, rtol=tolerance)
    assert torch.equal(run_linear(x[-1:], layer, precision, threads=1), result[-1:])


def rounded_to_int8(x, kind):
    """Inputs that the kernels' own rounding leaves as they are."""
    groups = x.unflatten(1, (-1, 32))
    if kind in ("IQ4_NL", "IQ4_XS", "MXFP4", "Q5_0", "Q5_1", "Q5_K", "Q6_K"):
        # Beside such an outlier, no two neighbours are large enough to coarsen the scale.
        groups[..., 0], groups[..., 1] = 2 * groups.abs().amax(2), 0
    scales = groups.abs().amax(2, keepdim=True) / 127
    return ((groups * (1 / scales)).round() * scales).flatten(1)


@pytest.mark.parametrize("kind", quantised.TILED_TYPES)
@settings(max_examples=15)
@given(st.integers(1, 110), st.integers(1, 19), st.integers(1, 70), st.sampled_from([None, None, 0, 0x77, 255]))
def test_each_gguf_type_runs_from_its_own_integers(kind, count, blocks, outputs, fill):
    inputs = blocks * 32 if quantised.block_size(kind)[0] == 32 else (blocks % 3 + 1) * 256
    torch.manual_seed(count)
    x, data = torch.randn(count, inputs), quantised.random_blocks(kind, (outputs, inputs), count, fill)
    x[0] = -1  # with the largest integers, the sum nearest to overflowing 16 bits
    x = (
        rounded_to_int8(x, kind)
        if kind != "Q8_0"
        else x.clamp(-1, 1).mul(32767).round().div(32767).index_fill(1, torch.tensor(0), -1)
    )
    layer = Linear(BlockMatrix(kind, data), torch.randn(outputs))
    result = run_linear(x, layer, formats.EXACT[kind])
    expected = x.double() @ quantised.dequantised(kind, data).double().T + layer.bias
    torch.testing.assert_close(result, expected.float(), atol=5e-5, rtol=1e-5)
    assert torch.equal(run_linear(x[-1:], layer, formats.EXACT[kind], threads=1), result[-1:])


@pytest.mark.parametrize("kind", quantised.TILED_TYPES)
def test_every_height_of_tile_gives_a_row_the_same_bits(kind):
    x = torch.randn(12, 512, generator=torch.Generator().manual_seed(0))
    layer = Linear(BlockMatrix(kind, quantised.random_blocks(kind, (20, 512), 0, None)))
    together = run_linear(x, layer, formats.EXACT[kind])
    for count in range(1, len(x)):
        assert torch.equal(run_linear(x[-count:], layer, formats.EXACT[kind], threads=1), together[-count:])


@pytest.mark.parametrize(
    ("kind", "fill"), [("IQ4_NL", 0), ("IQ4_NL", 255), ("MXFP4", 0x77), ("MXFP4", 255), ("Q5_0", 255), ("Q6_K", 255)]
)
def test_the_largest_weights_overflow_no_sum(kind, fill):
    width = quantised.block_size(kind)[0]
    data = quantised.random_blocks(kind, (1, width), fill=fill)
    pairs = torch.stack([torch.ones(201), torch.linspace(0, 1, 201)], 1)
    x = torch.cat([pairs, -pairs, pairs.flip(1)]).repeat(1, width // 2)
    found = run_linear(x, Linear(BlockMatrix(kind, data)), formats.EXACT[kind])
    torch.testing.assert_close(found, x @ quantised.dequantised(kind, data).T, rtol=0.008, atol=0)


@pytest.mark.parametrize("kind", ["IQ4_XS", "Q5_K", "Q6_K"])
def test_inputs_are_rounded_no_more_than_llama_cpp_does(kind):
    torch.manual_seed(0)
    x, data = torch.randn(200, 512), quantised.random_blocks(kind, (64, 512))
    weights, sections = quantised.dequantised(kind, data), x.unflatten(1, (-1, 256))
    scales = sections.abs().amax(2, keepdim=True) / 127
    theirs = ((sections / scales).round() * scales).flatten(1) @ weights.T
    ours = run_linear(x, Linear(BlockMatrix(kind, data)), formats.EXACT[kind])
    assert (ours - x @ weights.T).norm() < (theirs - x @ weights.T).norm()


@pytest.mark.parametrize("kind", quantised.TILED_TYPES)
def test_each_gguf_type_takes_about_its_size_in_the_file(kind):
    weights, size = quantised.block_size(kind)
    assert 1 <= formats.EXACT[kind].panel_bytes(256) / processor.LANES / (256 // weights * size) < 1.04


def test_mxfp4_from_safetensors_runs_as_transformers_reads_it():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    blocks, scales = torch.randint(256, (3, 40, 90, 16)).byte(), torch.randint(116, 124, (3, 40, 90)).byte()
    scales[1, 3, 5] = 0
    weights = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)[1].T[1::2]
    up = mxfp4.read_matrix("experts", blocks, scales)[np.arange(40, 80)][np.arange(1, 40, 2)]
    assert torch.equal(up.dequantise(), weights)
    x = rounded_to_int8(torch.randn(7, 2880), "MXFP4")
    torch.testing.assert_close(run_linear(x, Linear(up), formats.EXACT["MXFP4"]), x @ weights.T, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("bits", [4, 6])
@given(st.integers(1, 70), st.integers(1, 100), st.sampled_from([0, 0.3, -5]), st.sampled_from([0, 1e-3, 1]))
@settings(max_examples=30)
def test_a_fitted_grid_beats_one_from_the_least_weight_to_the_greatest(bits, outputs, inputs, mean, spread):
    torch.manual_seed(inputs)
    weights = torch.randn(outputs, inputs) * spread + mean
    found = run_linear(torch.eye(inputs), Linear(weights), formats.Blocks(Code(bits), Scaling.ZERO_POINT)).T
    runs = torch.nn.functional.pad(weights, (0, -inputs % 32)).unflatten(1, (-1, 32 if bits == 4 else 16))
    low = runs.amin(2, keepdim=True).clamp_max(0)
    step = ((runs.amax(2, keepdim=True).clamp_min(0) - low) / (2**bits - 1)).clamp_min(1e-9)
    plain_error = (((runs - low) / step).round() * step + low - runs).norm()
    is_typical = spread == 1 and abs(mean) < 1 and outputs > 8 and inputs >= 32
    # Beyond the fit, a scale is rounded to float16 and a zero point to a quarter.
    assert (found - weights).norm() <= plain_error + (
        0 if is_typical else step.expand_as(runs).norm() / 8 + 1e-3 * weights.norm()
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_match_torch_far_into_both_tails(activation):
    x = torch.cat([torch.linspace(-12, 12, 500), torch.tensor([-1e4, -100, -70, 0, 70, 100, 1e4])])[:, None]
    result = run_linear(x, Linear(torch.ones(1, 1)), "float32", activation)
    torch.testing.assert_close(result, ACTIVATIONS[activation](x.double()).float(), atol=2e-6, rtol=2e-6)


@pytest.mark.parametrize("precision", ["float32", "float16", "int8", "int4"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_only(precision, poison):
    x = torch.ones(3, 40)
    x[1, 37] = poison
    result = run_linear(x, Linear(torch.ones(5, 40)), precision, Activation.SILU)
    assert result.isfinite().all(1).tolist() == [True, False, True]


@given(st.integers(1, 700), st.integers(1, 40), st.booleans())
def test_passes_over_logits_match_numpy(size, count, with_ties):
    values = np.random.default_rng(size).normal(0, 8, size).astype(np.float32)
    row = Logits(values := values.round() if with_ties else values)
    assert [token for token, _ in row.best(count)] == np.argsort(-values, kind="stable")[:count].tolist()
    assert row.normaliser == pytest.approx(float(torch.from_numpy(values).double().logsumexp(0)), abs=1e-6)
    assert HOST.are_finite(values[None])
    p = HOST.softmax(values[None], HOST.column([0.5]))
    np.testing.assert_allclose(p[0], (torch.from_numpy(values) * 0.5).softmax(0), atol=1e-6)
    drawn, totals = HOST.draw(p, HOST.column([count / 41]))[0, 0], np.cumsum(p[0], dtype=np.float64)
    assert totals[drawn] - p[0, drawn] - 1e-6 <= count / 41 <= totals[drawn] + 1e-6
    values[count % size] = np.nan
    assert not HOST.are_finite(values[None])


def test_an_expert_that_no_token_chose_is_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr("llms.engine.loop.Engine.warm_up", lambda *_: None)  # its tokens would choose others
    folder = checkpoints.build("qwen3-many-experts", tmp_path / "model", num_hidden_layers=1)
    routed = checkpoints.reference(folder)(torch.tensor([IDS[:3]]), output_router_logits=True)
    chosen = set(routed.router_logits[0].topk(5).indices.flatten().tolist())
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    for name in (name for name in tensors if ".experts." in name and int(name.split(".")[5]) not in chosen):
        tensors[name].fill_(torch.nan)
    assert any(tensor.isnan().any() for tensor in tensors.values())
    safetensors.torch.save_file(tensors, tmp_path / "broken")
    (tmp_path / "broken").replace(folder / "model.safetensors")
    with LLM.from_pretrained(folder, precision="float32") as llm:
        torch.testing.assert_close(all_logits(llm.backend, IDS[:3]), routed.logits[0], atol=1e-4, rtol=0)


def test_two_models_run_at_once(tiny):
    with LLM.from_pretrained(tiny("gpt2")) as first, LLM.from_pretrained(tiny("qwen2")) as second:

        def replies(llm):
            return [llm.generate("def", seed=seed, temperature=1, max_tokens=40) for seed in range(10)]

        expected, found = [replies(first), replies(second)], {}
        threads = [
            threading.Thread(target=lambda llm=llm: found.update({llm: replies(llm)})) for llm in (first, second)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert [found[first], found[second]] == expected


@pytest.mark.full
def test_a_second_start_compiles_nothing(tiny):
    LLM.from_pretrained(tiny("gpt2")).close()
    script = (
        "import sys, llms; llms.LLM.from_pretrained(sys.argv[1]).generate('a', max_tokens=2, top_k=3, logprobs=1);"
        "from llms.backends.native.kernels.compiler import compiled_count; print(compiled_count())"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tiny("gpt2")], cwd=PROJECT).strip() == b"0"


@pytest.mark.full
@pytest.mark.parametrize(
    ("cpu", "features"),
    [
        # NumPy runs on no x86 without SSE4.
        ("x86-64-v2", "+ssse3,+sse4.1,+sse4.2") if processor.IS_X86 else ("generic", ""),
        ("haswell", AVX2),
        ("skylake-avx512", f"{AVX2},+avx512f,+avx512bw"),
        ("haswell", f"{AVX2},+avx512f,+avx512vl,+avx512vnni"),
    ],
    ids=["plainest", "AVX2", "AVX-512 without VNNI", "VNNI on 256 bits"],
)
def test_kernels_are_right_on_plainer_processors(cpu, features):
    if missing := set(features.split(",")) - {"", *llvmlite.binding.get_host_cpu_features().flatten().split(",")}:
        pytest.skip(f"needs {missing}")
    tests = ["tests/backends/test_kernels.py", "tests/test_contract.py", "tests/engine/test_independence.py"]
    if "avx512" in features:  # these differ from a tested processor only in the integer tiles
        tests = ["tests/backends/test_kernels.py::test_each_gguf_type_runs_from_its_own_integers"]
    elif features == AVX2 and (processor.REGISTER_LANES, processor.HAS_BYTE_DOT) == (8, False):
        # It differs from this processor at most in how it prefetches and broadcasts.
        tests = [
            f"{__file__}::{test_linear_layer_of_any_size_matches_torch_and_its_own_single_rows.__name__}",
            f"{__file__}::{test_each_gguf_type_runs_from_its_own_integers.__name__}[Q4_K]",
        ]
    chosen = "not (quality or torch_backend or scripted or draft_model)"
    command = [sys.executable, "-m", "pytest", "-xq", "-m", "not full", "-k", chosen, *tests]
    result = subprocess.run(
        command,
        env=os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features},
        cwd=PROJECT,
        capture_output=True,
    )
    assert result.returncode == 0, result.stdout.decode()[-3000:]


@pytest.mark.skipif("QEMU_CPU" not in os.environ, reason="`make test-arm` runs it")
def test_on_arm_sdot_is_found_where_the_processor_has_it():
    has_sdot = {"neoverse-n1": True, "a64fx": False}[os.environ["QEMU_CPU"]]
    assert has_sdot == processor.HAS_BYTE_DOT


@pytest.mark.skipif(not processor.IS_ARM, reason="`make test-arm` runs it")
@pytest.mark.parametrize("kind", ["Q8_0", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "MXFP4"])
def test_on_arm_integer_tiles_widen_or_use_sdot_and_spill_nothing(kind, monkeypatch):
    # Code that comes from the cache has no assembly.
    monkeypatch.setattr(compiler.DiskCache, "load_overload", lambda *_: None)
    formats.EXACT[kind].kernel.__wrapped__()
    multiply = "smlal" if kind == "Q8_0" else "sdot" if processor.HAS_BYTE_DOT else "smull"
    blocks = re.split(r"\n\.LBB\w+:", compiler._entry_points[-1]._library.get_asm_str())
    loops = [block for block in blocks if f"\t{multiply}\tv" in block]
    assert len(loops) >= (processor.INT8_TILE_ROWS if kind == "Q8_0" else processor.UNPACKING_TILE_ROWS)
    assert not [line for loop in loops for line in re.findall(r"\t(?:st|ld)[rp]\tq.*\[sp|\tmla\tv.*", loop)]


def test_a_step_that_begins_as_a_helper_gives_up_wakes_it_again(monkeypatch):
    visits, may_return = [], threading.Event()
    helping = mock.Mock(side_effect=lambda *_: (visits.append(1), may_return.wait()))
    monkeypatch.setattr(pool, "help_out", helping)
    threads, no_stages = pool.Pool(2, 64), np.zeros(1, STAGE)
    threads.run(no_stages, 1)
    wait_until(lambda: visits)
    threads.run(no_stages, 1)
    may_return.set()
    wait_until(lambda: len(visits) == 2, seconds=20)
    threads.close()
