// A kernel, as ptx.py parsed it and as the families decoded it.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "core/types.h"

namespace sim {

struct Warp;

// Constants and special registers are registers too.
using Reg = int;
constexpr Reg kSink = 0;  // written as _
constexpr Reg kNoRegister = -1;

struct Operand {
  // 'r'egister, 'c'onstant, 'n'egated predicate, 'v'ector, 'p'air (a|b), 'a'ddress or 'l'abel
  char kind;
  std::vector<Reg> registers;  // of an address: the base, then any coordinates
  i64 value;                   // a constant, an address's offset or a label's instruction
};

struct Statement {
  int line;
  std::string opcode;
  Reg guard;
  bool guard_negated;
  std::vector<Operand> operands;
};

// Runs an instruction for the lanes whose guard is true. There is at least one.
using Action = std::function<void(Warp&, Lanes)>;

struct Instruction {
  int line;
  Reg guard;
  bool guard_negated;
  Action action;
  std::vector<Reg> reads, writes;
  bool is_copy = false;       // ptxas gives both sides one register
  bool aligned = false;       // the whole warp runs it together
  Reg members = kNoRegister;  // or else the lanes in this mask do
};

struct Program {
  std::vector<Instruction> instructions;
  int registers;
  std::map<Reg, u64> constants;
  std::map<Reg, u32> shared_addresses;  // of variables, within a block
  std::map<Reg, std::string> special_registers;
  u32 local_bytes;
};

// Throws for any form that no family knows.
Instruction decode(const Statement& statement);

}  // namespace sim
