// The sm100 GEMM's choice of a variant and its arguments, for tests that need no GPU.
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "bindings/sm100_rehearsal.h"

namespace py = pybind11;
using namespace fp8blk;
using namespace fp8blk::sm100;

PYBIND11_MODULE(fp8blk_sm100, module) {
  using namespace py::literals;
  py::module_::import("fp8blk_host");  // for Routing

  py::enum_<Element>(module, "Element")
      .value("float32", Element::kFloat32)
      .value("bfloat16", Element::kBFloat16)
      .value("float16", Element::kFloat16)
      .value("code", Element::kE4M3)
      .value("exponent", Element::kExponent)
      .value("packed", Element::kPackedExponents);

  py::class_<View>(module, "View")
      .def(py::init<>())
      .def(py::init([](uintptr_t address, std::array<int64_t, 3> strides, Element element) {
        return View{reinterpret_cast<char*>(address), strides[0], strides[1], strides[2], element};
      }));

  py::class_<GemmShape>(module, "Shape")
      .def(py::init([](int m, int n, int k, int batches, std::array<int, 2> block, Routing routing,
                       int runs) { return GemmShape{m, n, k, batches, block[0], block[1], routing, runs}; }),
           "m"_a, "n"_a, "k"_a, "batches"_a = 1, "block_size"_a = std::array{128, 128},
           "routing"_a = Routing::kDense, "listed_runs"_a = 0);

  py::class_<GemmParams>(module, "Params")
      .def(py::init([](GemmShape shape, View a, View a_scales, View w, View w_scales, View bias, View out,
                       View rows, bool powers_of_two) {
        const ScaleFormat format = powers_of_two ? ScaleFormat::kPowerOfTwo : ScaleFormat::kFloat32;
        return GemmParams{shape, a, a_scales, w, w_scales, bias, out, rows, format, {}};
      }))
      .def_property_readonly("exponents", scales_are_exponents);

  py::class_<Plan>(module, "Plan")
      .def_property_readonly("variant", [](const Plan& plan) { return spec_of(plan.variant).name; })
      .def_readonly("sms", &Plan::sms)
      .def("__repr__", describe);

  module.def(
      "choose",
      [](GemmShape shape, int expected_m, bool exponents, bool batch_invariant, int num_sms) {
        constexpr int kB200Sms = 148;
        return choose_plan({shape, expected_m, exponents, batch_invariant, num_sms}, kB200Sms);
      },
      "shape"_a, "expected_m"_a, "exponents"_a = false, "batch_invariant"_a = false, "num_sms"_a = 0);

  py::class_<Rehearsal>(module, "Rehearsal")
      .def_readonly("can_implement", &Rehearsal::can_implement)
      .def_readonly("layouts_are_stock", &Rehearsal::layouts_are_stock)
      .def_readonly("grid", &Rehearsal::grid);

  module.def("rehearse", [](const GemmParams& params, const Plan& plan, int expected_m,
                            const std::function<uintptr_t(int64_t)>& allocate) {
    return rehearse(params, plan, expected_m,
                    [&](int64_t bytes) { return reinterpret_cast<char*>(allocate(bytes)); });
  });
}
