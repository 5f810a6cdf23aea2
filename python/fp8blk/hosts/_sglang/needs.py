"""The names of SGLang's that the hooks read at a call. `hooks` checks the functions that they replace."""

from .._hooks import Needs

_LAYERS = "sglang.srt.layers"

NEEDS: Needs = {
    "sglang.srt.environ:envs": (
        "SGLANG_OPT_HOPPER_BLOCK_FP8_BF16 SGLANG_ENABLE_FP8_SMALL_M_W8A16 SGLANG_OPT_FP8_WO_A_GEMM"
    ),
    "sglang.srt.arg_groups.model_hook:_probe_wo_a_weight_dtype": "model_config download_dir",
    "sglang.srt.server_args:ServerArgs": (
        "load_format weight_cache_mode cpu_offload_gb enable_lora lora_paths moe_a2a_backend"
        " enable_cp_decode_attn_tp fp8_gemm_runner_backend download_dir"
    ),
    f"{_LAYERS}.quantization.fp8_utils": "get_fp8_gemm_runner_backend",
    f"{_LAYERS}.quantization.fp8_utils:Mxfp8DenseGemmBackend": "UNSUPPORTED",
    f"{_LAYERS}.quantization.fp8:Fp8LinearMethod": (
        "w8a8_block_fp8_linear w8a8_mxfp8_linear block_quant use_marlin weight_block_size quant_config"
    ),
    f"{_LAYERS}.quantization.fp8:Fp8MoEMethod": (
        "is_fp4_expert dequant_fp4_to_fp8 convert_mxfp8_to_block weight_block_size quant_config"
    ),
    f"{_LAYERS}.moe.moe_runner.runner:MoeRunner": "config runner_backend lora_enabled",
    f"{_LAYERS}.moe.moe_runner.base:MoeRunnerConfig": (
        "layer activation is_gated gate_up_interleaved gemm1_alpha gemm1_beta gemm1_clamp_limit swiglu_limit"
        " no_combine routed_scaling_factor apply_router_weight_on_input"
    ),
    f"{_LAYERS}.moe.moe_runner.triton:TritonMoeQuantInfo": (
        "w13_weight w2_weight w13_scale w2_scale b13 b2 use_fp8_w8a8 block_shape w2_block_shape"
    ),
    f"{_LAYERS}.moe.token_dispatcher.standard:StandardDispatchOutput": "hidden_states_pre_quant",
    f"{_LAYERS}.layernorm:RMSNorm": (
        "variance_epsilon variance_size_override has_weight fp32_residual _quant_linear"
    ),
}

_V4 = "sglang.srt.models.deepseek_v4"

DEEPSEEK_V4_NEEDS: Needs = {
    f"{_V4}:wo_a_fp8_gemm_enabled": "quant_config",
    f"{_V4}:fused_rope_inplace": "q k freqs_cis positions inverse",
    f"{_V4}:MQALayer": "wo_a wo_a_fp8 n_local_groups qk_rope_head_dim freqs_cis",
    f"{_V4}:MQALayer._project_wo_a": "self o positions forward_batch inv_rope wo_a_quant_freqs",
    f"{_V4}:DeepseekV4ForCausalLM._setup_fp8_wo_a_scales": "self is_nextn",
}
