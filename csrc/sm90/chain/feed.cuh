// What fills the stages. The weights depend on no step's result, so they keep coming while the tokens of the
// next step are being made.
#pragma once

#include "common/global_memory.cuh"
#include "common/launch.cuh"
#include "sm90/chain/shared_memory.cuh"
#include "sm90/common/tma.cuh"

namespace fp8blk::sm90::chain {

// The coordinates of a box, in the last two dimensions of the weight's TMA descriptor.
__device__ __forceinline__ int2 place_of(const Step& step, int tile, int unit, int box) {
  return {(unit - tile * step.depth) * kUnitBlocks,
          (step.block_row(tile) * kTileRows + box * kSlabRows) / kSwizzleRows};
}

// Boxes that a CTA has in flight. More would only lengthen the memory system's queues, in which the sums wait
// too. A CTA that is ahead, filling the ring for a step that cannot start yet, leaves DRAM to the others.
constexpr int kInFlight = 4, kInFlightAhead = 2;

// The ring is full, and its first unit still waits for its tokens. Until those come, boxes further on are
// pulled into L2, at about DRAM's pace. They lie apart, so that DRAM stays busy while they are read from
// there.
__device__ __forceinline__ void prefetch_while_stalled(const CUtensorMap& map, const Step& step, Run rest,
                                                       const Cursor& stage) {
  constexpr int kBoxesAhead = 4, kStride = 3, kCyclesABox = 1000;
  const auto is_stalled = [&] { return !shared_memory().stage_free[stage.index].test_wait(stage.phase ^ 1); };
  const int first = rest.begin * kUnitBoxes + 1,
            end = min(rest.end * kUnitBoxes, first + kBoxesAhead * kStride);
#pragma unroll 1
  for (int box = first; box < end && is_stalled(); box += kStride) {
    const int unit = box / kUnitBoxes;
    const int2 place = place_of(step, step.by_depth.divide(unit), unit, box % kUnitBoxes);
    cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&map, 0, 0, place.x, place.y);
    for (const long long start = clock64(); clock64() - start < kCyclesABox && is_stalled();) continue;
  }
}

// For one thread.
__device__ __forceinline__ void load_weights(const Arguments& args, const TensorMaps& maps) {
  Shared& shared = shared_memory();
  Cursor stage, oldest;
  int in_flight = 0;
  const auto await_fewer_than = [&](int count) {
#pragma unroll 1
    for (; in_flight >= count; --in_flight, oldest.advance(kBoxes)) oldest.wait_full(shared.box_full);
  };
#pragma unroll 1
  for (Segments segment(args); segment.advance();) {
    const Step& step = segment.step();
    const CUtensorMap& map = maps.weights[segment.index];
    const int ring_end = segment.index > 0 ? segment.run.begin + kStages : -1;
#pragma unroll 1
    for (int unit = segment.unit; unit < segment.unit + segment.units; ++unit, stage.advance(kStages)) {
      if (unit == ring_end) {
        await_fewer_than(kInFlightAhead);
        prefetch_while_stalled(map, step, {unit, segment.run.end}, stage);
      }
      stage.wait_free(shared.stage_free);
#pragma unroll
      for (int i = 0; i < kUnitBoxes; ++i, ++in_flight) {
        const int box = stage.index * kUnitBoxes + i;
        const int2 place = place_of(step, segment.tile, unit, i);
        await_fewer_than(unit < ring_end ? kInFlightAhead : kInFlight);
        cute::SM90_TMA_LOAD_4D::copy(&map, reinterpret_cast<uint64_t*>(&shared.box_full[box]), kDropFromL2,
                                     shared.weights[box], 0, 0, place.x, place.y);
        shared.box_full[box].arrive_and_expect_tx(sizeof(Box));
      }
    }
  }
}

// For one thread. Rows past the last token hold stale bytes, which reach no result.
__device__ __forceinline__ void load_tokens(const Arguments& args) {
  Shared& shared = shared_memory();
  Cursor stage;
  wait_for_previous_kernel();
#pragma unroll 1
  for (int index = 0; index < kSteps; ++index) {
    const Step& step = args.plan.steps[index];
    const Run run = step.run_of(blockIdx.x);
    const TokenUnit *first = args.at<TokenUnit>(step.input), *end = first + step.depth,
                    *from = first + run.begin - step.by_depth.divide(run.begin) * step.depth;
    for (uint32_t ready = 0; index > 0 && run.begin < run.end && ready != step.depth * kUnitBlocks;)
      ready = load_acquire(args.at<uint32_t>(step.ready));
    fence_for_tma_loads();
#pragma unroll 1
    for (int left = run.end - run.begin; left > 0; --left, stage.advance(kStages)) {
      Barrier& full = shared.tokens_full[stage.index];
      stage.wait_free(shared.stage_free);
      cute::SM90_BULK_COPY_G2S::copy(from, reinterpret_cast<uint64_t*>(&full), &shared.tokens[stage.index],
                                     sizeof(TokenUnit));
      full.arrive_and_expect_tx(sizeof(TokenUnit));
      if (++from == end) from = first;
    }
  }
}

// For the math warps.
__device__ __forceinline__ void load_weight_scales(const Arguments& args) {
#pragma unroll 1
  for (int i = threadIdx.x - 32 * kFirstMathWarp; i < args.plan.units * kUnitBlocks; i += kMathThreads) {
    int index = kSteps - 1;
    while (args.plan.steps[index].first_unit > i / kUnitBlocks) --index;
    const Step& step = args.plan.steps[index];
    const int unit = blockIdx.x * step.share + i / kUnitBlocks - step.first_unit;
    if (unit >= step.units) continue;
    const int tile = step.by_depth.divide(unit),
              block = (unit - tile * step.depth) * kUnitBlocks + i % kUnitBlocks;
    reinterpret_cast<float*>(shared_memory().weight_scales)[i] = __ldcg(reinterpret_cast<const float*>(
        args.params.products[index].w_scales.at(0, step.block_row(tile), block)));
  }
  meet<kMathWarpsMeet>();
}

}  // namespace fp8blk::sm90::chain
