// Kernel choice and tile scheduling for the tests and the tuning scripts, which need no GPU for them.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>

#include "gemm/plan.h"

namespace py = pybind11;
using namespace fp8blk;
using namespace fp8blk::sm90;

namespace {

using Clusters = std::array<int, kMaxCluster + 1>;

Capacity to_capacity(const Clusters& clusters) { return std::bit_cast<Capacity>(clusters); }

// Every tile that the kernel's CTAs get, as (batch, row, row_end, column), found as the scheduler warp
// finds them: from the start of a span of batches.
std::vector<std::array<int, 4>> scheduled_tiles(const GemmShape& shape, const Plan& plan,
                                                std::vector<int> rows) {
  const TileScheduler scheduler(shape, plan.grid(),
                                {reinterpret_cast<char*>(rows.data()), 0, 0, sizeof(int)});
  const int span = ceil_div(shape.batches, 32);
  std::vector<std::array<int, 4>> tiles;
  for (int first = 0; first < shape.batches; first += span) {
    const int64_t units = scheduler.count_units(first, least(first + span, shape.batches));
    for (int64_t unit = 0; unit < units; ++unit) {
      for (int rank = 0; rank < plan.cluster_rows * plan.cluster_columns; ++rank) {
        tiles.push_back(std::bit_cast<std::array<int, 4>>(scheduler.locate(first, unit, rank)));
      }
    }
  }
  return tiles;
}

}  // namespace

PYBIND11_MODULE(fp8blk_host, module) {
  using namespace py::literals;
  py::enum_<Routing>(module, "Routing")
      .value("dense", Routing::kDense)
      .value("masked", Routing::kMasked)
      .value("grouped", Routing::kGrouped);

  py::class_<Variant>(module, "Variant")
      .def_readonly("tokens", &Variant::tokens)
      .def_readonly("weights", &Variant::weights)
      .def_readonly("swapped", &Variant::swapped)
      .def_readonly("math_groups", &Variant::math_groups)
      .def_readonly("parts", &Variant::parts)
      .def_readonly("quantizes", &Variant::quantizes)
      .def_property_readonly("weights_per_scale", &Variant::weights_per_scale)
      .def_property_readonly("scale_warps", &Variant::scale_warps);
  module.attr("variants") = std::vector<Variant>(std::begin(kVariants), std::end(kVariants));

  py::class_<Plan>(module, "Plan")
      .def_readonly("variant", &Plan::variant)
      .def_readonly("splits", &Plan::splits)
      .def_readonly("cluster_rows", &Plan::cluster_rows)
      .def_readonly("cluster_columns", &Plan::cluster_columns)
      .def_readonly("band", &Plan::band)
      .def_readonly("stages", &Plan::stages)
      .def_readonly("clusters", &Plan::clusters)
      .def_readonly("single_tile", &Plan::single_tile)
      .def_readonly("prefetch_blocks", &Plan::prefetch_blocks)
      .def_readonly("stream_weights", &Plan::stream_weights)
      .def_property_readonly("shared_bytes", [](const Plan& plan) {
        return shared_layout(kVariants[plan.variant], plan.stages, plan.single_tile).total;
      });

  py::class_<PlanRequest>(module, "Request")
      .def(py::init([](int m, int n, int k, int batches, Routing routing, std::optional<int> expected_m,
                       std::array<int, 2> block, bool can_quantize, bool batch_invariant, int num_sms) {
             return PlanRequest{{m, n, k, batches, block[0], block[1], routing},
                                batches,
                                expected_m.value_or(m),
                                can_quantize,
                                batch_invariant,
                                num_sms};
           }),
           "m"_a, "n"_a, "k"_a, "batches"_a = 1, "routing"_a = Routing::kDense, "expected_m"_a = py::none(),
           "block_size"_a = std::array{128, 128}, "can_quantize"_a = false, "batch_invariant"_a = false,
           "num_sms"_a = 0)
      .def("candidates",
           [](const PlanRequest& request, const Clusters& clusters) {
             return candidate_plans(request, to_capacity(clusters));
           })
      .def("choose", [](const PlanRequest& request,
                        const Clusters& clusters) { return choose_plan(request, to_capacity(clusters)); })
      .def("estimate",
           [](const PlanRequest& request, const Plan& plan, const Clusters& clusters) {
             return estimate_microseconds(request, plan, to_capacity(clusters));
           })
      .def("tiles", [](const PlanRequest& request, const Plan& plan, std::vector<int> rows) {
        return scheduled_tiles(request.shape, plan, std::move(rows));
      });

  module.def("split_blocks", [](int k_blocks, int splits, int rank) {
    const BlockRange range = split_blocks(k_blocks, splits, rank);
    return std::pair{range.begin, range.end};
  });
}
