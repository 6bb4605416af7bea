// Evaluates the arithmetic on sizes that a plan recorded (runtime/sizes.py), for a new call.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <stdexcept>
#include <string_view>
#include <tuple>
#include <vector>

namespace ext {

enum class Operation {
  kAdd,
  kSubtract,
  kMultiply,
  kFloorDivide,
  kRemainder,
  kMinimum,
  kMaximum,
  kGcd,
  // Guards, which compute nothing.
  kLess,
  kNotLess,
  kEqual,
  kNotEqual,
};

// One call's values, as Formulas::evaluate returned them.
class Values {
 public:
  explicit Values(const pybind11::bytes& bytes) : bytes_(bytes) {}

  int64_t operator[](size_t index) const {
    if (index >= bytes_.size() / sizeof(int64_t)) throw std::out_of_range("no such value");
    int64_t value;
    std::memcpy(&value, bytes_.data() + index * sizeof(value), sizeof(value));
    return value;
  }

 private:
  std::string_view bytes_;
};

struct Formulas {
  // The operation, and the indices of its two operands and of its result.
  using Instruction = std::tuple<Operation, uint32_t, uint32_t, uint32_t>;

  size_t inputs;
  std::vector<int64_t> initial;  // the inputs come first, and constants are in place
  std::vector<Instruction> instructions;
  std::vector<std::vector<uint32_t>> tuples;  // of the values that Python needs

  // The inputs are `sizes`, from signature(), and then `ints`.
  // Returns the values and the tuples, or None if the plan does not hold for these inputs.
  pybind11::object evaluate(const pybind11::bytes& sizes, const pybind11::list& ints) const {
    const std::string_view given = sizes;
    if (given.size() / sizeof(int64_t) + ints.size() != inputs)
      throw std::invalid_argument("a plan is given another number of sizes than it was made for");
    std::vector<int64_t> values = initial;
    std::memcpy(values.data(), given.data(), given.size());
    size_t next = given.size() / sizeof(int64_t);
    for (pybind11::handle each : ints) values[next++] = each.cast<int64_t>();
    for (const auto& [operation, a, b, result] : instructions) {
      if (!apply(operation, values[a], values[b], values[result])) return pybind11::none();
    }
    pybind11::tuple found(tuples.size());
    for (size_t i = 0; i < tuples.size(); ++i) {
      pybind11::tuple one(tuples[i].size());
      for (size_t j = 0; j < tuples[i].size(); ++j) one[j] = pybind11::int_(values[tuples[i][j]]);
      found[i] = std::move(one);
    }
    const auto* bytes = reinterpret_cast<const char*>(values.data());
    return pybind11::make_tuple(pybind11::bytes(bytes, values.size() * sizeof(int64_t)), found);
  }

  // False if a guard fails, or if int64 would not give Python's result.
  static bool apply(Operation operation, int64_t a, int64_t b, int64_t& result) {
    switch (operation) {
      case Operation::kAdd:
        return !__builtin_add_overflow(a, b, &result);
      case Operation::kSubtract:
        return !__builtin_sub_overflow(a, b, &result);
      case Operation::kMultiply:
        return !__builtin_mul_overflow(a, b, &result);
      case Operation::kFloorDivide:
        if (b <= 0) return false;
        result = a / b - (a % b < 0);
        return true;
      case Operation::kRemainder:
        if (b <= 0) return false;
        result = a % b < 0 ? a % b + b : a % b;
        return true;
      case Operation::kMinimum:
        result = std::min(a, b);
        return true;
      case Operation::kMaximum:
        result = std::max(a, b);
        return true;
      case Operation::kGcd:
        if (a < 0 || b < 0) return false;
        result = std::gcd(a, b);
        return true;
      case Operation::kLess:
        return a < b;
      case Operation::kNotLess:
        return a >= b;
      case Operation::kEqual:
        return a == b;
      case Operation::kNotEqual:
        return a != b;
    }
    return false;
  }
};

}  // namespace ext
