// Kernel choice and tile scheduling for the tests and the tuning scripts, which need no GPU for them.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>

#include "sm90/fp8_gemm/plan/cost_correction.h"
#include "sm90/fp8_gemm/plan/cost_model.h"
#include "sm90/fp8_gemm/plan/first_wave.h"
#include "sm90/mxfp8_gemm/plan/plan.h"

namespace py = pybind11;
using namespace fp8blk;
using namespace fp8blk::sm90::fp8;
namespace mxfp8 = fp8blk::sm90::mxfp8;
using Fp8Planner = fp8blk::sm90::fp8::Planner;

namespace {

using Constants = std::array<double, sizeof(CostConstants) / sizeof(double)>;

// Every tile that the kernel's CTAs get, as (batch, row, row_end, column), found as the scheduler warp
// finds them: from the start of a span of batches.
std::vector<std::array<int, 4>> scheduled_tiles(const GemmShape& shape, const Plan& plan,
                                                std::vector<int> rows, Units which) {
  const TileScheduler scheduler(plan.tiled(shape), plan.grid(),
                                {reinterpret_cast<char*>(rows.data()), 0, 0, sizeof(int)});
  const int batches = scheduler.batches(), span = ceil_div(batches, 32);
  std::vector<std::array<int, 4>> tiles;
  for (int first = 0; first < batches; first += span) {
    const int64_t units = scheduler.count_units(first, least(first + span, batches), which);
    for (int64_t unit = 0; unit < units; ++unit) {
      for (int rank = 0; rank < plan.cluster_rows * plan.cluster_columns; ++rank) {
        tiles.push_back(std::bit_cast<std::array<int, 4>>(scheduler.locate(first, unit, rank, which)));
      }
    }
  }
  return tiles;
}

// For each MXFP8 plan that upconverts tokens beside the product: the head's rows, the count of sections, the
// pieces as (section, row, column), and each CTA's tiles as (row, row_end, first section, pieces awaited in a
// section).
py::list mxfp8_streams(int m, int n, int k, int num_sms) {
  const mxfp8::Request request{{m, n, k, 1, 1, mxfp8::kGroup}, true, false, num_sms};
  py::list streams;
  for (const mxfp8::Plan& plan : mxfp8::Planner::candidates(request, kH100Capacity)) {
    if (!plan.streams) continue;
    const mxfp8::TokenStream stream = plan.token_stream(request.shape);
    std::vector<std::array<int, 3>> pieces;
    for (unsigned i = 0; i < stream.pieces(); ++i)
      pieces.push_back(std::bit_cast<std::array<int, 3>>(stream.piece(i)));

    const TileScheduler scheduler(request.shape, plan.grid(), {});
    std::vector<std::vector<std::array<int, 4>>> ctas(plan.clusters * plan.cluster_size());
    for (int i = 0; i < scheduler.count_units(0, 1) * plan.cluster_size(); ++i) {
      const Tile tile =
          scheduler.locate_dense(i / plan.cluster_size(), plan.splits > 1 ? 0 : i % plan.cluster_size());
      const int group = stream.raster_group_of(tile.row);
      const int row_end = least(tile.row_end, tile.row + plan.grid().tile_rows);
      ctas[i % ctas.size()].push_back(
          {tile.row, row_end, stream.first_section(group), stream.pieces_in_section(group)});
    }
    streams.append(py::make_tuple(stream.head_rows(), stream.sections(), pieces, ctas));
  }
  return streams;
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
      .def_property_readonly("swap_ab", &Variant::swap_ab)
      .def_property_readonly("has_m_tail", &Variant::has_m_tail)
      .def_readonly("buffers", &Variant::buffers)
      .def_property_readonly("kind", [](const Variant& variant) { return int(variant.kind); })
      .def_readonly("math_groups", &Variant::math_groups)
      .def_readonly("parts", &Variant::parts)
      .def_property_readonly("quantizes", &Variant::quantizes)
      .def_property_readonly("weights_per_scale", &Variant::weights_per_scale);
  module.attr("variants") = std::vector<Variant>(std::begin(kVariants), std::end(kVariants));

  py::class_<Plan>(module, "Plan")
      .def_readonly("variant", &Plan::variant)
      .def_readonly("splits", &Plan::splits)
      .def_readonly("cluster_rows", &Plan::cluster_rows)
      .def_readonly("cluster_columns", &Plan::cluster_columns)
      .def_readonly("raster_group", &Plan::raster_group)
      .def_readonly("stages", &Plan::stages)
      .def_readonly("clusters", &Plan::clusters)
      .def_readonly("single_tile", &Plan::single_tile)
      .def_readonly("prefetch_blocks", &Plan::prefetch_blocks)
      .def_readonly("prefetch_rows", &Plan::prefetch_rows)
      .def_readonly("prefetch_depth", &Plan::prefetch_depth)
      .def_readonly("stream_weights", &Plan::stream_weights)
      .def_readonly("quantizer_sms", &Plan::quantizer_sms)
      .def_readonly("quantizer_starts_wide", &Plan::quantizer_starts_wide)
      .def_readonly("quantizers_share_blocks", &Plan::quantizers_share_blocks)
      .def("__repr__", Fp8Planner::describe)
      .def_property_readonly("shared_bytes", [](const Plan& plan) { return plan.layout().total; });

  py::class_<Request>(module, "Request")
      .def(py::init([](int m, int n, int k, int batches, Routing routing, std::optional<int> expected_m,
                       std::array<int, 2> block, bool can_quantize, bool batch_invariant, int num_sms,
                       int listed_runs, bool swiglu, bool scale_is_given) {
             return Request{{m, n, k, batches, block[0], block[1], routing, listed_runs, swiglu},
                            batches,
                            expected_m.value_or(m),
                            can_quantize,
                            batch_invariant,
                            num_sms,
                            scale_is_given};
           }),
           "m"_a, "n"_a, "k"_a, "batches"_a = 1, "routing"_a = Routing::kDense, "expected_m"_a = py::none(),
           "block_size"_a = std::array{128, 128}, "can_quantize"_a = false, "batch_invariant"_a = false,
           "num_sms"_a = 0, "listed_runs"_a = 0, "swiglu"_a = false, "scale_is_given"_a = false)
      .def("candidates",
           [](const Request& request) { return Fp8Planner::candidates(request, kH100Capacity); })
      .def("choose", [](const Request& request) { return Fp8Planner::choose(request, kH100Capacity); })
      .def("estimate", [](const Request& request,
                          const Plan& plan) { return Policy::estimate(request, plan, kH100Capacity); })
      .def("features",
           [](const Request& request, const Plan& plan) {
             return features_of(request, plan, {request, plan, kH100Capacity});
           })
      .def("gains_from_swiglu",
           [](Request request) {
             const Plan plain = Fp8Planner::choose(request, kH100Capacity);
             request.shape.swiglu = true;
             return gains_from_swiglu(request, Fp8Planner::choose(request, kH100Capacity), plain,
                                      kH100Capacity);
           })
      .def("tiles",
           [](const Request& request, const Plan& plan, std::vector<int> rows) {
             return scheduled_tiles(request.shape, plan, std::move(rows), Units::kAll);
           })
      .def("full_and_light_tiles",
           [](const Request& request, const Plan& plan, const std::vector<int>& rows) {
             return std::pair(scheduled_tiles(request.shape, plan, rows, Units::kFull),
                              scheduled_tiles(request.shape, plan, rows, Units::kLight));
           })
      .def("m_tail_slice",
           [](const Request& request, const Plan& plan, int tile_row) {
             const Variant& variant = kVariants[plan.variant];
             return std::bit_cast<std::array<int, 4>>(
                 plan.m_tail(request.shape).slice(variant.tokens, variant.weights, tile_row));
           })
      .def("first_tile",
           [](const Request& request, const Plan& plan, int cluster, int rank) {
             const int tile_rank = plan.splits > 1 ? 0 : rank;
             const GemmShape shape = plan.tiled(request.shape);
             const Tile tile = FirstWave::covers(shape, plan)
                                   ? FirstWave(shape, plan).tile(plan.grid(), cluster, tile_rank)
                                   : TileScheduler(shape, plan.grid(), {}).locate_dense(cluster, tile_rank);
             return std::bit_cast<std::array<int, 4>>(tile);
           })
      .def("streamed_pieces", [](const Request& request, const Plan& plan) {
        const TokenStream stream = plan.token_stream(request.shape);
        std::vector<std::array<int, 3>> pieces;
        for (int i = 0; i < stream.count(); ++i)
          pieces.push_back({stream.at(i).row_piece, stream.at(i).block, stream.flag_of(stream.at(i))});
        return pieces;
      });

  // For fitting: the constants as a flat list, and many estimates in one call.
  module.attr("hidden_units") = kHiddenUnits, module.attr("largest_exponent") = kLargestExponent;
  module.attr("cost_constants") = std::bit_cast<Constants>(kCostConstants);
  module.def("formula", [](std::vector<std::pair<Request, Plan>> cases) {
    return py::cpp_function([cases = std::move(cases)](const Constants& flat) {
      const auto constants = std::bit_cast<CostConstants>(flat);
      std::vector<double> estimates;
      for (const auto& [request, plan] : cases)
        estimates.push_back(
            formula_microseconds(request.shape, plan, {request, plan, kH100Capacity}, constants));
      return estimates;
    });
  });
  module.def("swept_variant", swept_variant);
  module.def("mxfp8_streams", mxfp8_streams);
  module.def("divide", [](uint32_t value, uint32_t divisor) { return Divisor(divisor).divide(value); });
  module.def("split_point",
             [](int k_blocks, int splits, int rank) { return split_point(k_blocks, Divisor(splits), rank); });
}
