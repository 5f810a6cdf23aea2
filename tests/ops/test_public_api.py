"""What is promised for ever: names, signatures and schemas. Also what an import does."""

import inspect
import operator
import pkgutil
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fp8blk
from fp8blk import parallel
from fp8blk.hosts import deep_gemm
from support.example_calls import KERNEL_OPS, OPS, as_tuple, example_call, raw
from support.oracle import assert_same_bits

QUANTIZE = "scale_format='fp32', scale_layout='tma', eps=1e-10"
GEMM = "block_size=(128, 128), out_dtype=torch.bfloat16"
SWIGLU = "swiglu_limit=None, swiglu_alpha=1.0, swiglu_beta=0.0"
ROUTE = "scoring='softmax', renormalize=True, bias=None, groups=None, top_groups=None, is_padding=None"
EXPERTS = (
    "block_size=(128, 128), activation='silu', routed_scaling_factor=1.0, apply_router_weight_on_input=False"
)
EXPERT_EXTRAS = f"w13_bias=None, w2_bias=None, {SWIGLU}, scale_format='fp32', expert_map=None"
SIGNATURES = {
    "quantize": f"(x, group_size=128, *, {QUANTIZE})",
    "dequantize": "(q, scales, group_size=128, *, dtype=torch.bfloat16)",
    "silu_mul_quantize": f"(x, group_size=128, *, masked_m=None, {QUANTIZE}, activation='silu', {SWIGLU})",
    "rms_norm_quantize": f"(x, weight, residual=None, *, norm_eps=1e-06, group_size=128, {QUANTIZE})",
    "quantize_weight": "(w, block_size=(128, 128), *, scale_format='fp32')",
    "dequantize_weight": "(q, scales, block_size=(128, 128), *, dtype=torch.bfloat16)",
    "pack_ue8m0": "(scales)",
    "unpack_ue8m0": "(packed, groups)",
    "tma_layout": "(scales)",
    "gemm": f"(a, a_scales, w, w_scales, bias=None, *, {GEMM})",
    "gemm_silu_mul_quantize": "(a, a_scales, w, w_scales, bias=None, *, block_size=(128, 128), "
    f"product_dtype=torch.bfloat16, scale_format='fp32', scale_layout='tma', activation='silu', {SWIGLU})",
    "bmm": f"(a, a_scales, w, w_scales, bias=None, *, {GEMM})",
    "linear": "(x, w, w_scales, bias=None, *, block_size=(128, 128), scale_format='fp32', input_scale=None)",
    "grouped_gemm": f"(a, a_scales, w, w_scales, offsets, *, {GEMM})",
    "masked_gemm": f"(a, a_scales, w, w_scales, masked_m, *, expected_m=None, {GEMM})",
    "moe": f"(x, w13, w13_scales, w2, w2_scales, topk_ids, topk_weights, *, {EXPERTS}, combine=True, "
    f"{EXPERT_EXTRAS}, out=None)",
    "route": f"(logits, top_k, *, {ROUTE})",
    "routed_moe": "(x, router, w13, w13_scales, w2, w2_scales, top_k, *, router_bias=None, "
    f"fp32_logits=False, {ROUTE}, {EXPERTS}, {EXPERT_EXTRAS})",
    "requantize_weight": "(q, scales, block_size, *, to, scale_format='fp32')",
    "requantize_weight_ue8m0": "(q, scales, block_size=(128, 128))",
    "shard_weight": "(q, scales, *, dim, rank, world_size, block_size=(128, 128))",
    "to_fnuz": "(q, scales)",
    "dequantize_mxfp4": "(blocks, scales, *, dtype=torch.bfloat16)",
    "pack_weight_scales": "(q, scales, block_size=(128, 128))",
    "unpack_weight_scales": "(q, scales, block_size=(128, 128))",
    "swizzle_scales": "(scales)",
    "unswizzle_scales": "(swizzled, rows, groups)",
}

SCHEMAS = """
quantize(Tensor x, int group_size=128, *, str scale_format="fp32", str scale_layout="tma", float eps=1e-10)
    -> (Tensor, Tensor)
dequantize(Tensor q, Tensor scales, int group_size=128, *, ScalarType dtype=bfloat16) -> Tensor
silu_mul_quantize(Tensor x, int group_size=128, *, Tensor? masked_m=None, str scale_format="fp32",
    str scale_layout="tma", float eps=1e-10, str activation="silu", float? swiglu_limit=None,
    float swiglu_alpha=1.0, float swiglu_beta=0.0) -> (Tensor, Tensor)
rms_norm_quantize(Tensor x, Tensor weight, Tensor? residual=None, *, float norm_eps=1e-6, int group_size=128,
    str scale_format="fp32", str scale_layout="tma", float eps=1e-10) -> (Tensor, Tensor, Tensor)
quantize_weight(Tensor w, int[] block_size=[128, 128], *, str scale_format="fp32") -> (Tensor, Tensor)
dequantize_weight(Tensor q, Tensor scales, int[] block_size=[128, 128], *, ScalarType dtype=bfloat16)
    -> Tensor
pack_ue8m0(Tensor scales) -> Tensor
unpack_ue8m0(Tensor packed, int groups) -> Tensor
tma_layout(Tensor scales) -> Tensor
route(Tensor logits, int top_k, *, str scoring="softmax", bool renormalize=True, Tensor? bias=None,
    int? groups=None, int? top_groups=None, Tensor? is_padding=None) -> (Tensor, Tensor)
routed_moe(Tensor x, Tensor router, Tensor w13, Tensor w13_scales, Tensor w2, Tensor w2_scales, int top_k, *,
    Tensor? router_bias=None, bool fp32_logits=False, str scoring="softmax", bool renormalize=True,
    Tensor? bias=None, int? groups=None, int? top_groups=None, Tensor? is_padding=None,
    int[] block_size=[128, 128], str activation="silu", float routed_scaling_factor=1.0,
    bool apply_router_weight_on_input=False, Tensor? w13_bias=None, Tensor? w2_bias=None,
    float? swiglu_limit=None, float swiglu_alpha=1.0, float swiglu_beta=0.0, str scale_format="fp32",
    Tensor? expert_map=None, int options=-1) -> Tensor
gemm_silu_mul_quantize(Tensor a, Tensor a_scales, Tensor w, Tensor w_scales, Tensor? bias=None, *,
    int[] block_size=[128, 128], ScalarType product_dtype=bfloat16, str scale_format="fp32",
    str scale_layout="tma", str activation="silu", float? swiglu_limit=None, float swiglu_alpha=1.0,
    float swiglu_beta=0.0, int options=-1) -> (Tensor, Tensor)
gemm(Tensor a, Tensor a_scales, Tensor w, Tensor w_scales, Tensor? bias=None, *, int[] block_size=[128, 128],
    ScalarType out_dtype=bfloat16, int options=-1) -> Tensor
bmm(Tensor a, Tensor a_scales, Tensor w, Tensor w_scales, Tensor? bias=None, *, int[] block_size=[128, 128],
    ScalarType out_dtype=bfloat16, int options=-1) -> Tensor
linear(Tensor x, Tensor w, Tensor w_scales, Tensor? bias=None, *, int[] block_size=[128, 128],
    str scale_format="fp32", Tensor? input_scale=None, int options=-1) -> Tensor
grouped_gemm(Tensor a, Tensor a_scales, Tensor w, Tensor w_scales, Tensor offsets, *,
    int[] block_size=[128, 128], ScalarType out_dtype=bfloat16, int options=-1) -> Tensor
masked_gemm(Tensor a, Tensor a_scales, Tensor w, Tensor w_scales, Tensor masked_m, *, SymInt? expected_m=None,
    int[] block_size=[128, 128], ScalarType out_dtype=bfloat16, int options=-1) -> Tensor
moe(Tensor x, Tensor w13, Tensor w13_scales, Tensor w2, Tensor w2_scales, Tensor topk_ids,
    Tensor topk_weights, *, int[] block_size=[128, 128], str activation="silu",
    float routed_scaling_factor=1.0, bool apply_router_weight_on_input=False, Tensor? w13_bias=None,
    Tensor? w2_bias=None, float? swiglu_limit=None, float swiglu_alpha=1.0, float swiglu_beta=0.0,
    str scale_format="fp32", Tensor? expert_map=None, bool combine=True, int options=-1) -> Tensor
requantize_weight(Tensor q, Tensor scales, int[] block_size, *, int[] to, str scale_format="fp32")
    -> (Tensor, Tensor)
requantize_weight_ue8m0(Tensor q, Tensor scales, int[] block_size=[128, 128]) -> (Tensor, Tensor)
shard_weight(Tensor q, Tensor scales, *, int dim, int rank, int world_size, int[] block_size=[128, 128])
    -> (Tensor, Tensor)
to_fnuz(Tensor q, Tensor scales) -> (Tensor, Tensor)
dequantize_mxfp4(Tensor blocks, Tensor scales, *, ScalarType dtype=bfloat16) -> Tensor
pack_weight_scales(Tensor q, Tensor scales, int[] block_size=[128, 128]) -> Tensor
unpack_weight_scales(Tensor q, Tensor scales, int[] block_size=[128, 128]) -> Tensor
swizzle_scales(Tensor scales) -> Tensor
unswizzle_scales(Tensor swizzled, SymInt rows, int groups) -> Tensor
"""

LAYER = "block_size=(128, 128), scale_format='fp32'"
LAYOUTS = "input_layouts=None, output_layouts=None, use_local_output=True"
MODEL_SIGNATURES = {
    "convert": "(model, *, filter=None, skip=(), block_size=None, scale_format=None)",
    "update_weights": "(model, named_tensors)",
    "from_pretrained": "(name_or_folder, model_class=None, **kwargs)",
    "prepare_weight": "(q, scales, block_size=(128, 128))",
    "enable_fusion": "(enabled=True)",
    "nn.Linear": f"(in_features, out_features, bias=True, device=None, dtype=None, *, {LAYER})",
    "nn.Experts": f"(num_experts, hidden_size, intermediate_size, device=None, *, {LAYER}, "
    "activation='silu', swiglu_limit=None, swiglu_alpha=1.0, swiglu_beta=0.0, gated=None, bias=False, "
    "dtype=None)",
    "training.linear": "(x, weight, bias=None, *, scale_format='fp32', keep_weight_codes=True)",
    "training.moe": "(x, w13, w2, topk_ids, topk_weights, *, activation='silu', routed_scaling_factor=1.0, "
    f"apply_router_weight_on_input=False, combine=True, {EXPERT_EXTRAS}, keep_weight_codes=True)",
    "training.weight_gradient": "(grad, x, offsets=None, *, add_to=None, out_dtype=torch.bfloat16, "
    "scale_format='fp32')",
    "training.convert": "(model, *, filter=None, skip=(), scale_format='fp32')",
    "parallel.ColwiseParallel": f"(*, parts=1, head_dim=None, {LAYOUTS})",
    "parallel.RowwiseParallel": f"(*, {LAYOUTS})",
    "parallel.ExpertParallel": "()",
}

RECIPE = "recipe=None, recipe_a=None, recipe_b=None, compiled_dims={!r}, disable_ue8m0_cast=False"
CONTIGUOUS = (
    f"a, b, d, grouped_layout, {RECIPE.format('nk')}, use_psum_layout=False, ensure_zero_padding=True"
)
# Each signature, and the names that have it.
DEEP_GEMM = {
    f"(a, b, d, c=None, {RECIPE.format('')}, alpha=None)": "fp8_gemm_nt fp8_gemm_nn fp8_gemm_tn fp8_gemm_tt "
    "fp8_fp4_gemm_nt fp8_fp4_gemm_nn fp8_fp4_gemm_tn fp8_fp4_gemm_tt",
    f"({CONTIGUOUS}, expected_m_for_psum_layout=None)": "m_grouped_fp8_gemm_nt_contiguous "
    "m_grouped_fp8_fp4_gemm_nt_contiguous",
    f"({CONTIGUOUS})": "m_grouped_fp8_gemm_nn_contiguous m_grouped_fp8_fp4_gemm_nn_contiguous",
    f"(a, b, d, masked_m, expected_m, {RECIPE.format('nk')})": "m_grouped_fp8_gemm_nt_masked "
    "fp8_m_grouped_gemm_nt_masked m_grouped_fp8_fp4_gemm_nt_masked",
    "(expr, a, b, d, c=None, recipe=(1, 128, 128))": "fp8_einsum",
    "(lhs, rhs, out)": "gemm_fp8_fp8_bf16_nt wgrad_gemm_fp8_fp8_fp32_nt",
    "(lhs, rhs, out, m_indices)": "m_grouped_gemm_fp8_fp8_bf16_nt_contiguous",
    "(lhs, rhs, out, masked_m, expected_m)": "m_grouped_gemm_fp8_fp8_bf16_nt_masked",
    "()": "get_num_sms get_pdl get_mk_alignment_for_contiguous_layout get_m_alignment_for_contiguous_layout "
    "get_k_alignment_for_contiguous_layout",
    "(num_sms)": "set_num_sms",
    "(enabled)": "set_pdl",
    "(new_value)": "set_mk_alignment_for_contiguous_layout",
    "(expected_m=None, num_groups=None)": "get_theoretical_mk_alignment_for_contiguous_layout",
    "(mn, element_size)": "get_tma_aligned_size",
    "(sf)": "get_mn_major_tma_aligned_tensor get_mn_major_tma_aligned_packed_ue8m0_tensor",
    "(sf, mn, k, recipe, num_groups=None, is_sfa=None, disable_ue8m0_cast=False)": (
        "transform_sf_into_required_layout"
    ),
    "(x_fp8, sf, gran_k=128, use_packed_ue8m0=False)": "cast_back_from_fp8",
    "(packed, sf, gran_k=128, use_packed_ue8m0=False)": "cast_back_from_fp4",
    "(x, use_ue8m0=False, gran_k=128, use_packed_ue8m0=False)": "per_token_cast_to_fp8 per_token_cast_to_fp4",
    "(x, use_ue8m0=False, gran_k=128)": "per_block_cast_to_fp8 per_channel_cast_to_fp8",
    "(x, dims, use_ue8m0=False)": "per_custom_dims_cast_to_fp8",
    "(x)": "ceil_to_ue8m0 pack_ue8m0_to_int get_col_major_tma_aligned_tensor",
    "(packed_sf)": "unpack_ue8m0_from_int",
    "(a)": "transpose_packed_fp4",
    "(a, b, d, c=None)": "cublaslt_gemm_nt",
    "(a, b, d, ks, grouped_layout, c=None, recipe=(1, 1, 128), compiled_dims='mn', use_psum_layout=False)": (
        "k_grouped_fp8_gemm_nt_contiguous k_grouped_fp8_gemm_tn_contiguous"
    ),
    "(sf, grouped_layout, ks, gran_k, k_alignment=None, use_psum_layout=False)": (
        "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor"
    ),
    "(x, y)": "align ceil_div",
}

# Importing one of these makes it an attribute of the package.
SUBMODULES = ("hosts", "parallel")


def test_names():
    public = {name for name in vars(fp8blk) if not name.startswith("_")} - set(SUBMODULES)
    models = {name.partition(".")[0] for name in MODEL_SIGNATURES} - set(SUBMODULES)
    assert public == {*OPS, *models, "build_info", "config"} == set(fp8blk.__all__) - {"__version__"}
    assert {name for name in vars(fp8blk.nn) if not name.startswith("_")} == {"Experts", "Linear"}
    training = {"Experts", "Linear", "convert", "linear", "moe", "weight_gradient"}
    assert {name for name in vars(fp8blk.training) if not name.startswith("_")} == training
    styles = {"ColwiseParallel", "ExpertParallel", "RowwiseParallel"}
    assert {name for name in vars(parallel) if not name.startswith("_")} == styles
    assert Path(fp8blk.__file__).with_name("py.typed").exists()


def signature_of(function):
    assert function.__doc__
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


@pytest.mark.parametrize("name", [*OPS, *MODEL_SIGNATURES])
def test_signature(name):
    assert signature_of(operator.attrgetter(name)(fp8blk)) == (SIGNATURES | MODEL_SIGNATURES)[name]


def test_the_drop_in_for_deep_gemm():
    public = {name for name in vars(deep_gemm) if not name.startswith("_")}
    assert public == set(deep_gemm.__all__)
    assert {name: signature_of(getattr(deep_gemm, name)) for name in public - {"testing", "utils"}} == {
        name: signature for signature, names in DEEP_GEMM.items() for name in names.split()
    }


def test_modules():
    def public(package):
        return {module.name for module in pkgutil.iter_modules(package.__path__) if module.name[0] != "_"}

    assert public(fp8blk) - {"libfp8blk"} == {
        "nn",
        "training",
        *SUBMODULES,
    }  # pkgutil takes the library for a module
    assert public(fp8blk.hosts) == {"deep_gemm"}
    assert not public(fp8blk.nn) | public(fp8blk.training) | public(parallel)
    assert public(deep_gemm) == {"testing", "utils"}


def test_no_other_op_is_public():
    names = {
        name.removeprefix("fp8blk::") for name in torch._C._dispatch_get_all_op_names() if "fp8blk::" in name
    }
    assert {name for name in names if not name.startswith("_")} == set(OPS)


def test_schemas():
    schemas = re.split(r"\n(?=\w)", SCHEMAS.strip())
    for op, schema in zip(OPS, schemas, strict=True):
        assert raw(op)._schema == torch._C.parse_schema("fp8blk::" + " ".join(schema.split()))
        assert torch.Tag.pt2_compliant_tag in raw(op).tags


@pytest.mark.parametrize("op", OPS)
def test_function_and_op_agree_on_defaults(device, op):
    call, function = example_call(op, device), getattr(fp8blk, op)
    defaults = {name: p.default for name, p in inspect.signature(function).parameters.items()}
    defaults.pop("out", None)  # it takes the function to a private op
    for got, expected in zip(as_tuple(function(**call)), as_tuple(raw(op)(**defaults | call)), strict=True):
        assert_same_bits(got, expected)


def test_build_info():
    info = fp8blk.build_info()
    assert set(info) == {"version", "cuda", "cuda_version", "cuda_archs", "cutlass_version", "notes"}
    assert any("compiled and not yet run" in note for note in info["notes"]) == any(
        arch.startswith("100") for arch in info["cuda_archs"]
    )
    assert info["version"] == fp8blk.__version__
    assert info["cuda"] == Path(fp8blk.__file__).with_name("libfp8blk.so").exists()
    assert all(bool(info[key]) == info["cuda"] for key in ("cuda_version", "cuda_archs", "cutlass_version"))


@pytest.mark.gpu
@pytest.mark.parametrize("op", KERNEL_OPS)
def test_no_python_runs_between_an_op_and_its_launch(op):
    call, frames = example_call(op, "cuda"), []
    function = raw(op)
    sys.setprofile(lambda frame, event, _: frames.append(frame.f_code.co_name) if event == "call" else None)
    try:
        function(**call)
    finally:
        sys.setprofile(None)
    assert frames == ["__call__"]


def run_python(program, **keywords):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, **keywords)


@pytest.mark.slow
def test_import_and_first_call_start_no_compiler_and_no_cuda():
    result = run_python(
        "import sys, torch, fp8blk\n"
        "from fp8blk.hosts import deep_gemm\n"
        "fp8blk.build_info()\n"
        "with fp8blk.config(batch_invariant=True):\n"
        "    fp8blk.linear(torch.ones(4, 128), *fp8blk.quantize_weight(torch.ones(128, 128)))\n"
        "assert not {'torch._dynamo', 'torch._inductor', 'transformers', 'safetensors'} & set(sys.modules)\n"
        "assert not {'triton', 'deep_gemm', 'flashinfer'} & set(sys.modules)\n"
        "assert not torch.cuda.is_initialized()"
    )
    assert result.returncode == 0, result.stderr


@pytest.fixture
def package_without_kernels(tmp_path):
    return shutil.copytree(fp8blk.__path__[0], tmp_path / "fp8blk", ignore=shutil.ignore_patterns("*.so"))


@pytest.mark.slow
def test_build_without_kernels_takes_cuda_calls_and_says_how_to_get_them(package_without_kernels):
    result = run_python(
        "import torch, fp8blk\n"
        "from fp8blk._backends.choice import why_unavailable\n"
        "assert not fp8blk.build_info()['cuda']\n"
        "cuda = torch.DispatchKeySet(torch.DispatchKey.CUDA)\n"  # where a CUDA tensor would be sent
        "print(torch.ops.fp8blk.quantize.default.redispatch(cuda, torch.full((1, 128), 448.0))[1].item())\n"
        "print(why_unavailable('native', torch.device('cuda', 0)))",
        cwd=package_without_kernels.parent,
    )
    assert result.stdout.startswith("1.0\nthis fp8blk was built without nvcc; put"), result.stderr


@pytest.mark.slow
def test_broken_library_is_not_hidden(package_without_kernels):
    (package_without_kernels / "libfp8blk.so").write_bytes(b"not a library")
    result = run_python("import fp8blk", cwd=package_without_kernels.parent)
    assert result.returncode != 0 and "libfp8blk.so" in result.stderr
