#include "sm100/launch_variant.cuh"

FP8BLK_SM100_VARIANT(kMxfp8);
