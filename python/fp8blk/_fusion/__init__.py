"""The switch for our Inductor pass. Inductor itself is imported only when the switch is used."""


def enable_fusion(enabled: bool = True) -> None:
    """Make what `torch.compile` and AOTInductor compile from now on use the fused quantizers.

    Linear layers that share an input quantize it once. An RMSNorm, with the residual addition before it, and
    a SiLU·mul on the two halves of one tensor become part of the quantizer that they alone feed. Those skip a
    rounding to bf16, so results differ from the eager ones in a few codes.

    A `post_grad_custom_pre_pass` that is already set keeps running, before ours. Python floats become
    constants (`torch._dynamo.config.specialize_float`), as a norm's epsilon must be one.

    Args:
        enabled: False restores both settings.
    """
    from . import inductor_pass

    inductor_pass.uninstall()
    if enabled:
        inductor_pass.install()
