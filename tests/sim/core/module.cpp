#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "core/machine.h"
#include "core/rule.h"
#include "core/tensor_map.h"

namespace py = pybind11;
using namespace sim;

namespace {

using OperandRow = std::tuple<char, std::vector<Reg>, i64>;
using StatementRow = std::tuple<int, std::string, Reg, bool, std::vector<OperandRow>>;

Program make_program(const std::vector<StatementRow>& rows, int registers,
                     std::map<Reg, u64> constants, std::map<Reg, u32> shared_addresses,
                     std::map<Reg, std::string> special_registers, u32 local_bytes) {
  Program program{{},
                  registers,
                  std::move(constants),
                  std::move(shared_addresses),
                  std::move(special_registers),
                  local_bytes};
  for (const auto& [line, opcode, guard, negated, operands] : rows) {
    Statement statement{line, opcode, guard, negated};
    for (const auto& [kind, regs, value] : operands)
      statement.operands.push_back({kind, regs, value});
    program.instructions.push_back(decode(statement));
  }
  return program;
}

}  // namespace

PYBIND11_MODULE(_simulator, module) {
  static PyObject* const fault_type = py::exception<Fault>(module, "Fault").release().ptr();
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Fault& fault) {
      PyErr_SetObject(fault_type, py::make_tuple(fault.kind, fault.message).ptr());
    }
  });
  py::enum_<Completion>(module, "Completion")
      .value("immediate", Completion::kImmediate)
      .value("late", Completion::kLate)
      .value("random", Completion::kRandom);
  py::class_<Program>(module, "Program").def(py::init(&make_program));
  py::class_<Region>(module, "Region").def(py::init<u64, u64, bool>());
  py::class_<Launch>(module, "Launch")
      .def(py::init<std::array<u32, 3>, u32, u32, u32, std::string, std::vector<Region>>());
  py::class_<Schedule>(module, "Schedule").def(py::init<u64, Completion, u32, u32, u64, bool>());
  py::class_<Counts>(module, "Counts")
      .def_readonly("instructions", &Counts::instructions)
      .def_readonly("loaded_bytes", &Counts::loaded_bytes)
      .def_readonly("mma_columns", &Counts::mma_columns);
  module.def("run", [](const Program& program, const Launch& launch, const Schedule& schedule) {
    return Machine(program, launch, schedule).run();
  });
  py::class_<Rule>(module, "Rule").def_readwrite("is_broken", &Rule::is_broken);
  module.def("rules", &Rule::all, py::return_value_policy::reference);
  module.def("encode_tensor_map", [](u64 address, u32 element_bytes, std::vector<i64> sizes,
                                     std::vector<i64> strides, std::vector<i64> box,
                                     u32 swizzle_bytes) {
    return py::bytes(encode_tensor_map(address, element_bytes, sizes, strides, box, swizzle_bytes));
  });
}
