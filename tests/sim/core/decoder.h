// What an instruction family is written with.
//
// A family maps the start of an opcode to a function that takes the remaining modifiers and the
// operands from a Decoder, and returns the Action. Whatever it leaves untaken is an error. It may
// return nothing, to leave the statement to another family.
#pragma once

#include <initializer_list>

#include "core/machine.h"

namespace sim {

using Words = std::initializer_list<std::string_view>;

struct Address {
  Reg base;
  i64 offset;
  std::vector<Reg> coordinates;

  u64 of(Warp& warp, int lane) const { return warp[base][lane] + offset; }
};

class Decoder {
 public:
  Decoder(const Statement& statement, size_t known_prefix);

  // Modifiers may be taken in any order, but types come in theirs.
  bool take(std::string_view modifier);
  std::string_view take_any(Words modifiers);  // empty if there is none
  std::string_view take_one(Words modifiers);
  void require(Words modifiers);
  std::string take_starting_with(char letter);
  Type type();
  Type type(Words allowed);
  bool is_on_floats() const;
  Space space();
  int vector_size();
  int rounding(Words names = {"rn", "rz", "rm", "rp"});  // of <cfenv>, or -1

  // Operands come in order.
  bool has_operand() const { return next_ < statement_.operands.size(); }
  size_t operand_count() const { return statement_.operands.size(); }
  char next_kind() const { return has_operand() ? statement_.operands[next_].kind : 0; }
  Reg out();
  Reg in();
  std::pair<Reg, Reg> out_pair();       // the second is the sink if absent
  std::pair<Reg, bool> in_predicate();  // and whether it is negated
  std::vector<Reg> outs(size_t count = 0);
  std::vector<Reg> ins(size_t count = 0);
  std::vector<Reg> unchecked(size_t count);  // the Action keeps their RegisterStates itself
  i64 constant();
  Address address(size_t coordinates = 0);
  int label();

  void check(bool condition, std::string_view problem) const;
  void check_nothing_is_left() const;

  Instruction instruction;

 private:
  const Operand& operand(std::string_view kinds);

  const Statement& statement_;
  std::vector<std::string> modifiers_;
  size_t next_ = 0;
};

using Decode = std::function<Action(Decoder&)>;

struct Family {
  Family(std::initializer_list<std::pair<std::string, Decode>> opcodes);
};

inline Action do_nothing() {
  return [](Warp&, Lanes) {};
}

// An Action that sets `result` to compute(sources...) in each lane.
template <class Compute, class... Regs>
Action each_lane(Reg result, Compute compute, Regs... sources) {
  return [=](Warp& warp, Lanes lanes) {
    [&](u64* out, const auto*... in) {
      for_lanes(lanes, [&](int lane) { out[lane] = compute(in[lane]...); });
    }(warp[result], warp[sources]...);
  };
}

// The value of an operand that all the lanes must agree on.
u64 uniform(Warp& warp, Lanes lanes, Reg reg, int bits = 32);

}  // namespace sim
