// Checks and times GEMM plans, one for each line of standard input, at a few milliseconds each. plans.py
// writes the lines, and fit.py reads what this prints.
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <iostream>
#include <map>
#include <numeric>
#include <random>
#include <sstream>
#include <tuple>
#include <utility>
#include <vector>

#include "common/context.h"
#include "common/cuda_error.h"
#include "quantize/quantize.h"
#include "sm90/fp8_gemm/gemm.h"

using namespace fp8blk;
#define CHECK(call) check_cuda(call, #call)

namespace {

constexpr int64_t kWeightPoolBytes = int64_t{1} << 30;
constexpr int64_t kTokenValues = 1 << 28, kOutValues = 1 << 28, kScaleValues = 1 << 25;
constexpr int kSamples = 2048;

__device__ uint32_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9, x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x >> 32;
}

__device__ float uniform(uint64_t i) { return (mix(i + 0x9E3779B97F4A7C15) + 1.0f) * 0x1p-32f; }

template <class T>
__global__ void fill_normal(T* values, int64_t count, float mean, float deviation) {
  for (int64_t i = blockIdx.x * 256 + threadIdx.x; i < count; i += gridDim.x * 256) {
    const uint64_t seed = reinterpret_cast<uintptr_t>(values + i) * 2;
    values[i] =
        T(mean + deviation * sqrtf(-2 * __logf(uniform(seed))) * __cosf(6.2831853f * uniform(seed + 1)));
  }
}

template <class T>
char* normal_values(int64_t count, float mean, float deviation) {
  T* values;
  CHECK(cudaMalloc(&values, count * sizeof(T)));
  fill_normal<<<4096, 256>>>(values, count, mean, deviation);
  return reinterpret_cast<char*>(values);
}

// Stands for a server's own kernels, such as attention, which no later kernel overlaps.
__global__ void ordinary_kernel(float* values) { values[blockIdx.x * blockDim.x + threadIdx.x] += 1; }

// In a server some products follow such a kernel, and some follow one of ours and start early.
constexpr bool follows_ordinary_kernel(int call) { return call % 3 != 1; }

constexpr int kLaunchNanoseconds = 10000;

__global__ void wait_for(int nanoseconds) {
  for (int slept = 0; slept < nanoseconds; slept += kLaunchNanoseconds) __nanosleep(kLaunchNanoseconds);
}

struct Verdict {
  float squared_error, squared_value;
  unsigned unwritten, hash;
};

// A warp for each sampled element of the result.
__global__ void compare_samples(GemmParams p, TileScheduler scheduler, Verdict* verdict) {
  const GemmShape& s = p.shape;
  const int sample = blockIdx.x, weight = mix(3 * sample + 1) % s.batches,
            batch = s.routing == Routing::kGrouped ? 0 : weight;
  const RowRange rows = scheduler.rows_of(weight);
  if (rows.begin == rows.end) return;
  const int row = rows.begin + mix(3 * sample + 2) % (rows.end - rows.begin),
            column = mix(3 * sample + 3) % s.n;
  const auto code = [](const char* at) { return float(*reinterpret_cast<const __nv_fp8_e4m3*>(at)); };
  const auto scale = [](const char* at) { return *reinterpret_cast<const float*>(at); };
  float sum = 0;
  for (int k = threadIdx.x; k < s.k; k += 32) {
    sum += code(p.a.at(batch, row, k)) * code(p.w.at(weight, column, k)) *
           scale(p.a_scales.at(batch, row, k / s.block_k)) *
           scale(p.w_scales.at(weight, column / s.block_n, k / s.block_k));
  }
  for (int distance = 1; distance < 32; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
  const float error = sum - float(*reinterpret_cast<const __nv_bfloat16*>(p.out.at(batch, row, column)));
  if (threadIdx.x == 0)
    atomicAdd(&verdict->squared_error, error * error), atomicAdd(&verdict->squared_value, sum * sum);
}

// Counts the live elements that still hold the poison, and hashes them all.
__global__ void scan_result(GemmParams p, TileScheduler scheduler, Verdict* verdict) {
  const RowRange rows = scheduler.rows_of(blockIdx.y);
  unsigned unwritten = 0, hash = 0;
  for (int row = rows.begin + blockIdx.x; row < rows.end; row += gridDim.x) {
    const auto* values = reinterpret_cast<const uint16_t*>(
        p.out.row(p.shape.routing == Routing::kGrouped ? 0 : blockIdx.y, row));
    for (int column = threadIdx.x; column < p.shape.n; column += blockDim.x) {
      unwritten += values[column] == 0xFFFF;
      hash += values[column] * (2 * (row * 40503u + column) + 1);
    }
  }
  unwritten = __reduce_add_sync(~0u, unwritten), hash = __reduce_add_sync(~0u, hash);
  if (threadIdx.x % 32 == 0) atomicAdd(&verdict->unwritten, unwritten), atomicAdd(&verdict->hash, hash);
}

struct Case {
  GemmShape shape;
  int quantize;  // time `linear` rather than `gemm`
  int num_sms;   // which the plan keeps to
  sm90::fp8::Plan plan;

  auto problem() const { return std::tie(shape, quantize, num_sms); }
};

std::istream& operator>>(std::istream& in, Case& c) {
  int routing;
  GemmShape& s = c.shape;
  sm90::fp8::Plan& p = c.plan;
  in >> routing >> s.batches >> s.m >> s.n >> s.k >> s.block_n >> s.block_k >> c.quantize >> c.num_sms >>
      p.variant >> p.splits >> p.cluster_rows >> p.cluster_columns >> p.raster_group >> p.stages >>
      p.clusters >> p.single_tile >> p.prefetch_blocks >> p.prefetch_rows >> p.prefetch_depth >>
      p.stream_weights >> p.quantizer_sms >> p.quantizer_starts_wide >> p.quantizers_share_blocks;
  s.routing = Routing(routing);
  return in;
}

// A plan's calls, captured and checked.
struct Trial {
  std::string line;
  cudaGraphExec_t replay;
  int calls;
  Verdict verdict;
};

class Bench {
 public:
  Bench() {
    CHECK(cudaStreamCreate(&stream_));
    CHECK(cudaMalloc(&verdict_, sizeof(Verdict)));
    CHECK(cudaMalloc(&rows_, 4096 * sizeof(int)));
  }

  Trial prepare(const std::string& line, Case c) {
    const double mean_rows = c.shape.m;
    route(c.shape);
    const GemmShape& s = c.shape;
    const int64_t weight_bytes = int64_t{s.batches} * s.n * s.k;
    const double rough = 4 + std::max(weight_bytes / 3e6, 2 * mean_rows * weight_bytes / 1.4e9);
    Trial trial{.line = line,
                .calls = rough > kGraphMicroseconds ? 2 : round_up(int(kGraphMicroseconds / rough), 3)};
    // The trials go on through the pool in turn, so that no weight is still in L2 when it comes up again.
    const int copies =
        std::min<int64_t>({kWeightPoolBytes / weight_bytes, kMostCopies, 4 * kScaleValues / scale_stride(s)});
    trial.replay = capture(trial.calls, [&](bool last) { run(c, params(s, ++copy_ % copies), last); });

    const GemmParams p = params(s, copy_ % copies);
    const int64_t out_rows = int64_t{s.m} * (s.routing == Routing::kMasked ? s.batches : 1);
    CHECK(cudaMemsetAsync(out_, 0xFF, out_rows * s.n * 2, stream_));
    CHECK(cudaMemsetAsync(verdict_, 0, sizeof(Verdict), stream_));
    CHECK(cudaGraphLaunch(trial.replay, stream_));
    if (c.quantize) quantize(p, /*last=*/true);
    const TileScheduler scheduler(s, c.plan.grid(), p.rows);
    compare_samples<<<kSamples, 32, 0, stream_>>>(p, scheduler, verdict_);
    scan_result<<<dim3(ceil_div(1024, s.batches), s.batches), 256, 0, stream_>>>(p, scheduler, verdict_);
    CHECK(cudaMemcpyAsync(&trial.verdict, verdict_, sizeof(Verdict), cudaMemcpyDeviceToHost, stream_));
    CHECK(cudaStreamSynchronize(stream_));
    return trial;
  }

  // Races one problem's plans, each round in a new order, so that all meet the same power limit. Prints
  // microseconds, relative error, unwritten elements and the result's hash.
  void race(const std::vector<Trial>& trials) {
    std::vector<int> order(kRounds * trials.size());
    for (auto round = order.begin(); round != order.end(); round += trials.size()) {
      std::iota(round, round + trials.size(), 0);
      std::shuffle(round, round + trials.size(), shuffler_);
    }
    while (events_.size() <= order.size()) CHECK(cudaEventCreate(&events_.emplace_back()));
    hold_back(8);
    CHECK(cudaEventRecord(events_[0], stream_));
    for (size_t i = 0; i < order.size(); ++i) {
      CHECK(cudaGraphLaunch(trials[order[i]].replay, stream_));
      CHECK(cudaEventRecord(events_[i + 1], stream_));
    }
    CHECK(cudaStreamSynchronize(stream_));

    std::vector<std::vector<float>> milliseconds(trials.size());
    for (size_t i = 0; i < order.size(); ++i)
      CHECK(cudaEventElapsedTime(&milliseconds[order[i]].emplace_back(), events_[i], events_[i + 1]));
    for (size_t i = 0; i < trials.size(); ++i) {
      const auto& [line, replay, calls, verdict] = trials[i];
      std::ranges::sort(milliseconds[i]);
      std::printf("%s : %.3f %.2e %u %u\n", line.c_str(),
                  (1e3 * milliseconds[i][kRounds / 2] - idle_microseconds(calls)) / calls,
                  std::sqrt(verdict.squared_error / verdict.squared_value), verdict.unwritten, verdict.hash);
      CHECK(cudaGraphExecDestroy(replay));
    }
    std::fflush(stdout);
  }

 private:
  static constexpr int kRounds = 3, kGraphMicroseconds = 120, kMostCopies = 1024;

  template <class Call>
  cudaGraphExec_t capture(int calls, Call call) {
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    CHECK(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal));
    for (int i = 0; i < calls; ++i) {
      if (follows_ordinary_kernel(i))
        ordinary_kernel<<<32, 128, 0, stream_>>>(reinterpret_cast<float*>(spare_));
      call(/*last=*/i == calls - 1);
    }
    CHECK(cudaStreamEndCapture(stream_, &graph));
    CHECK(cudaGraphInstantiate(&replay, graph));
    CHECK(cudaGraphDestroy(graph));
    return replay;
  }

  // Keeps the GPU busy while the host queues a race, whose graphs are too short for it to keep ahead.
  void hold_back(int launches) const { wait_for<<<1, 1, 0, stream_>>>(kLaunchNanoseconds * launches); }

  // What a trial's graph takes without its calls.
  double idle_microseconds(int calls) {
    if (idle_.contains(calls)) return idle_[calls];
    constexpr int kReplays = 20;
    const cudaGraphExec_t replay = capture(calls, [](bool) {});
    CHECK(cudaGraphLaunch(replay, stream_));
    hold_back(8 * kReplays);
    CHECK(cudaEventRecord(events_[0], stream_));
    for (int i = 0; i < kReplays; ++i) {
      CHECK(cudaGraphLaunch(replay, stream_));
      CHECK(cudaEventRecord(events_[1], stream_));
    }
    CHECK(cudaStreamSynchronize(stream_));
    float milliseconds;
    CHECK(cudaEventElapsedTime(&milliseconds, events_[0], events_[1]));
    CHECK(cudaGraphExecDestroy(replay));
    return idle_[calls] = 1e3 * milliseconds / kReplays;
  }

  // For expert products, m comes in as the mean rows of an expert: each gets from half to one and a half
  // times that.
  void route(GemmShape& s) {
    if (s.routing == Routing::kDense) return;
    std::mt19937 random(0);
    std::vector<int> rows(s.batches);
    for (int& count : rows) count = s.m / 2 + random() % (s.m + 1);
    if (s.routing == Routing::kGrouped) std::partial_sum(rows.begin(), rows.end(), rows.begin());
    s.m = s.routing == Routing::kGrouped ? rows.back() : round_up(2 * s.m, 128);
    CHECK(cudaMemcpy(rows_, rows.data(), rows.size() * sizeof(int), cudaMemcpyHostToDevice));
  }

  // Bytes from one copy's weight scales to the next one's.
  static int64_t scale_stride(const GemmShape& s) {
    return round_up(int64_t{4} * s.batches * ceil_div(s.n, s.block_n) * ceil_div(s.k, s.block_k), 512);
  }

  GemmParams params(const GemmShape& s, int copy) const {
    const int64_t m = s.m, n = s.n, k = s.k, groups = ceil_div(k, s.block_k), padded = round_up(m, 4);
    const int64_t scale_bytes = ceil_div(n, s.block_n) * groups * 4;
    return {s,
            {codes_, m * k, k, 1, Element::kE4M3},
            {token_scales_, groups * padded * 4, 4, padded * 4, Element::kFloat32},
            {weights_ + copy * s.batches * n * k, n * k, k, 1, Element::kE4M3},
            {weight_scales_ + copy * scale_stride(s), scale_bytes, groups * 4, 4, Element::kFloat32},
            {},
            {out_, m * n * 2, n * 2, 2, Element::kBFloat16},
            {reinterpret_cast<char*>(rows_), 0, 0, 4, Element::kInt32}};
  }

  // The last call's differ, so that a kernel that takes the codes of the call before it is caught.
  View tokens(const GemmShape& s, bool last) const {
    return {tokens_ + (last ? 256 : 0), 0, s.k * 2, 2, Element::kBFloat16};
  }

  void quantize(const GemmParams& p, bool last) const {
    const GemmShape& s = p.shape;
    launch_quantize({{1, s.m, s.k, 1, s.block_k},
                     tokens(s, last),
                     p.a,
                     p.a_scales,
                     ScaleFormat::kFloat32,
                     kDefaultEps,
                     /*before_gemm=*/true},
                    stream_);
  }

  void run(const Case& c, GemmParams p, bool last) const {
    if (sm90::fp8::kVariants[c.plan.variant].quantizes()) {
      p.a = tokens(p.shape, last), p.a_scales = {};
    } else if (c.plan.quantizer_sms > 0) {
      p.token_flags = reinterpret_cast<uint32_t*>(flags_);
      sm90::fp8::launch_token_stream(tokens(p.shape, last), p, c.plan, stream_);
    } else if (c.quantize) {
      quantize(p, last);
    }
    sm90::fp8::launch_gemm(p, c.plan, stream_);
  }

  char* weights_ = normal_values<__nv_fp8_e4m3>(kWeightPoolBytes, 0, 112);
  char* codes_ = normal_values<__nv_fp8_e4m3>(kTokenValues, 0, 160);
  char* tokens_ = normal_values<__nv_bfloat16>(kTokenValues, 0, 1);
  char* token_scales_ = normal_values<float>(kScaleValues, 6e-3, 1e-3);
  char* weight_scales_ = normal_values<float>(kScaleValues, 1e-3, 2e-4);
  char* out_ = normal_values<__nv_bfloat16>(kOutValues, 0, 1);
  char* flags_ = normal_values<float>(kScaleValues, 0, 1);
  char* spare_ = normal_values<float>(4096, 0, 1);
  int copy_ = 0;
  std::map<int, double> idle_;
  int* rows_;
  Verdict* verdict_;
  cudaStream_t stream_;
  std::vector<cudaEvent_t> events_;
  std::mt19937 shuffler_;
};

}  // namespace

int main() {
  Bench bench;
  std::printf("clusters");
  ensure_context(0);
  for (const int clusters : capacity_of(nullptr).clusters) std::printf(" %d", clusters);
  std::printf("\n");
  std::vector<Trial> trials;
  Case last{};
  for (std::string line; std::getline(std::cin, line);) {
    Case c;
    std::istringstream(line) >> c;
    alarm(5);  // a deadlocked kernel ends the program, in the problem after the last one printed
    if (c.problem() != last.problem()) bench.race(std::exchange(trials, {}));
    trials.push_back(bench.prepare(line, last = c));
  }
  bench.race(trials);
}
