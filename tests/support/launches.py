"""What the GPU was given to do, by torch's profiler."""

import torch


def launched_by(calls):
    """The demangled name of each event that the calls cause, in the order of their starts."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for call in calls:
            call()
        torch.cuda.synchronize()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return [torch._C._demangle(event.name()) for event in events]
