"""The names of vLLM's that the plugin hooks, or reads at a call. Those that it imports fail by themselves."""

from .._hooks import Needs

_LAYERS = "vllm.model_executor.layers"
_MOE = f"{_LAYERS}.fused_moe"
_CREATE_WEIGHTS = (
    "self layer input_size_per_partition output_partition_sizes input_size output_size params_dtype"
)
_ROUTER = "top_k scoring_func renormalize eplb_state capture_fn _routing_replay_out"
_BIASED_ROUTER = f"{_ROUTER} e_score_correction_bias routed_scaling_factor num_fused_shared_experts bias_vl"

NEEDS: Needs = {
    "vllm.envs": "environment_variables VLLM_BATCH_INVARIANT VLLM_DISABLED_KERNELS VLLM_STRICT_QUANT_SCHEME",
    "vllm.model_inspection:_describe_kernel": "method",
    "vllm.platforms:current_platform": "get_moe_backends get_pass_manager_cls",
    "vllm.config:VllmConfig": "load_config offload_config parallel_config weight_transfer_config",
    "vllm.config.offload:UVAOffloadConfig": "cpu_offload_gb",
    "vllm.config:ParallelConfig": "enable_elastic_ep",
    "vllm.model_executor.model_loader.reload.inplace:reload_weights_from_iterator": (
        "vllm_config model weights_iterator is_checkpoint_format"
    ),
    # Linear layers
    "vllm.model_executor.kernels.linear": (
        "_POSSIBLE_FP8_KERNELS _POSSIBLE_FP8_BLOCK_KERNELS _POSSIBLE_MXFP8_KERNELS _get_linear_backend"
    ),
    "vllm.model_executor.kernels.linear:_resolve_backend_kernels": "kernels layer_desc quantization",
    f"{_LAYERS}.quantization.fp8:Fp8LinearMethod": "weight_block_size weight_quant_key activation_quant_key",
    f"{_LAYERS}.quantization.fp8:Fp8LinearMethod.create_weights": _CREATE_WEIGHTS,
    f"{_LAYERS}.quantization.compressed_tensors.schemes:CompressedTensorsW8A8Fp8.create_weights": (
        f"{_CREATE_WEIGHTS} weight_loader"
    ),
    "vllm.models.deepseek_v41.quant_config": "_mxfp8_linear_method_cls",
    # Experts
    f"{_MOE}.modular_kernel:FusedMoEExperts": (
        "w1_scale w2_scale w1_bias w2_bias block_shape activation_config"
    ),
    f"{_MOE}.modular_kernel:FusedMoEExperts.is_supported_config": (
        "cls moe_config weight_key activation_key activation_format"
    ),
    f"{_MOE}.modular_kernel:FusedMoEExpertsModular.apply": (
        "self output hidden_states w1 w2 topk_weights topk_ids activation global_num_experts expert_map"
        " a1q_scale a2_scale workspace13 workspace2 expert_tokens_meta apply_router_weight_on_input"
    ),
    f"{_MOE}.config:FusedMoEConfig": (
        "swiglu_limit swiglu_alpha swiglu_beta dp_size pcp_size is_sequence_parallel"
    ),
    f"{_MOE}.oracle.mxfp8": "_SUPPORTED_BACKENDS",
    f"{_MOE}.oracle.mxfp8:_mxfp8_backend_to_kernel_cls": "backend",
    f"{_MOE}.oracle.mxfp4": "_user_moe_activation_override_is_set",
    f"{_MOE}.oracle.mxfp4:Mxfp4MoeBackend": "EMULATION",
    f"{_MOE}.oracle.mxfp4:Mxfp4MoEKernelOracle": "maybe_skip_for_requantization_source",
    f"{_LAYERS}.quantization.mxfp4:select_mxfp4_moe_backend": "config",
    f"{_LAYERS}.quantization.mxfp4:select_deepseek_v4_mxfp4_moe_backend": "config",
    # Routing
    f"{_MOE}.runner.moe_runner:MoERunner": (
        "gate router routed_experts shared_experts _fse_fuse_gate _quant_method"
    ),
    f"{_MOE}.runner.moe_runner:MoERunner._forward_impl": (
        "self hidden_states router_logits shared_experts_input"
    ),
    f"{_MOE}.runner.shared_experts:SharedExperts": "maybe_forward_async wait output",
    f"{_MOE}.router.gate_linear:GateLinear": "is_unquantized out_dtype skip_bias_add",
    f"{_MOE}.router.fused_topk_router:FusedTopKRouter": _ROUTER,
    f"{_MOE}.router.fused_topk_bias_router:FusedTopKBiasRouter": f"{_BIASED_ROUTER} _hash_indices_table",
    f"{_MOE}.router.grouped_topk_router:GroupedTopKRouter": f"{_BIASED_ROUTER} num_expert_group topk_group",
}

# These are checked only when vLLM first compiles.
COMPILER_NEEDS: Needs = {
    "vllm.compilation.backends:split_graph": "graph splitting_ops",
    "vllm.compilation.passes.pass_manager:PostGradPassManager": "configure add",
    "vllm.ir.ops:rms_norm._fake_fn": "x weight epsilon variance_size",
    "vllm.ir.ops:fused_add_rms_norm._fake_fn": "x x_residual weight epsilon variance_size",
    "vllm.ir.ops:rotary_embedding._fake_fn": "positions query key head_size cos_sin_cache is_neox",
    "vllm.compilation.passes.inductor_pass:InductorPass": "hash_source",
    "vllm.utils.torch_utils": "LayerNameType _resolve_layer_name direct_register_custom_op",
    f"{_LAYERS}.attention.attention:get_attention_context": "layer_name",
    f"{_LAYERS}.attention.attention:unified_kv_cache_update": "key value layer_name",
}
