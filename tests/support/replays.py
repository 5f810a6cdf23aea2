"""Replays of a CUDA graph while a second stream competes for the SMs."""

import torch


def wrong_values_in_replays(run, expected, replays):
    """`run(0)` and `run(1)` take turns in the graph, and should give `expected[0]` and `expected[1]`."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.graph(graph):
        outs = [run(call % 2) for call in range(4)]
    wrong = torch.zeros((), dtype=torch.int64, device="cuda")
    for replay in range(replays):
        if replay % 2:
            with torch.cuda.stream(side):
                run(0)
        graph.replay()
        wrong += sum((out != expected[call % 2]).sum() for call, out in enumerate(outs))
    torch.cuda.synchronize()
    return wrong.item()
