// Runs one warp. Divergent lanes take turns, the earliest in the text first, and so meet again.
#include <utility>

#include "core/machine.h"

namespace sim {
namespace {

u64 special_register(const Warp& warp, std::string_view name, int lane) {
  const Launch& launch = warp.machine().launch;
  const auto [x, y, z] = launch.grid;
  const u32 block = warp.block.index;
  const std::pair<std::string_view, u32> values[] = {
      {"%tid.x", 32 * warp.index + lane},
      {"%ntid.x", launch.threads},
      {"%laneid", lane},
      {"%ctaid.x", block % x},
      {"%ctaid.y", block / x % y},
      {"%ctaid.z", block / x / y},
      {"%nctaid.x", x},
      {"%nctaid.y", y},
      {"%nctaid.z", z},
      {"%cluster_ctarank", warp.block.rank},
      {"%cluster_nctarank", launch.cluster_size},
  };
  for (const auto& [known, value] : values) {
    if (known == name) return value;
  }
  fail("unknown instruction", "the register ", name, " is not declared, or not modelled");
}

// ptxas places the wait for an asynchronous register where the PTX has it, and nowhere else.
void check_registers(Warp& warp, const Instruction& instruction) {
  const auto refuse_if_busy = [&](const RegisterState& state, const char* verb) {
    if (warp.clock.has_seen(state.busy_until)) return;
    fail("busy register", verb, " a register of <line ", state.line, ">, before waiting for that");
  };
  std::vector<RegisterState>& states = warp.register_states;
  if (instruction.is_copy) {
    RegisterState &source = states[instruction.reads[0]], &target = states[instruction.writes[0]];
    if (!target.is_copy && target.busy_until != source.busy_until) refuse_if_busy(target, "writes");
    target = source;
    target.is_copy = true;
    return;
  }
  for (const Reg reg : instruction.reads) {
    if (states[reg].is_result) refuse_if_busy(states[reg], "reads");
  }
  for (const Reg reg : instruction.writes) {
    if (!states[reg].is_copy) refuse_if_busy(states[reg], "writes");
    states[reg] = {.written_after = warp.register_fences};
  }
}

Lanes enabled_lanes(Warp& warp, const Instruction& instruction, Lanes lanes) {
  if (instruction.guard == kNoRegister) return lanes;
  Lanes set = 0;
  for (int lane = 0; lane < 32; ++lane) set |= Lanes(warp[instruction.guard][lane] & 1) << lane;
  return lanes & (instruction.guard_negated ? ~set : set);
}

// False if it has to wait.
bool execute(Warp& warp, Warp::Path& path, const Instruction& instruction) {
  warp.path = &path, warp.line = instruction.line, warp.leaving = 0;
  const Lanes lanes = enabled_lanes(warp, instruction, path.lanes);
  if (!lanes) return true;
  if (instruction.aligned || instruction.members != kNoRegister) {
    const Lanes named =
        instruction.aligned ? kAllLanes : warp[instruction.members][std::countr_zero(lanes)];
    if (const Lanes absent = named & warp.alive & ~path.lanes) {
      warp.wait_for("the lanes with mask", absent);
      return false;
    }
    if (lanes != (named & warp.alive)) fail("divergence", "other lanes run it than those named");
  }
  instruction.action(warp, lanes);
  if (path.awaits) return false;
  check_registers(warp, instruction);
  return true;
}

void regroup(std::vector<Warp::Path>& paths) {
  std::ranges::sort(paths, {}, &Warp::Path::next);
  for (size_t i = paths.size(); i-- > 1;) {
    if (paths[i].next != paths[i - 1].next) continue;
    paths[i - 1].lanes |= std::exchange(paths[i].lanes, 0);
  }
  std::erase_if(paths, [](const Warp::Path& path) { return !path.lanes; });
}

}  // namespace

std::string Warp::name() const { return text("warp ", index, " of block ", block.index); }

void start_warp(Warp& warp) {
  const Program& program = warp.machine().program;
  std::array<u64, 32> poisoned;
  poisoned.fill(~0ull);
  warp.registers.assign(program.registers, poisoned);
  warp.register_states.resize(program.registers);
  for (const auto& [reg, value] : program.constants) warp.registers[reg].fill(value);
  for (const auto& [reg, address] : program.shared_addresses) {
    warp.registers[reg].fill(in_block(warp.block.rank, address));
  }
  for (const auto& [reg, name] : program.special_registers) {
    for (int lane = 0; lane < 32; ++lane) warp[reg][lane] = special_register(warp, name, lane);
  }
  warp.local_memory.assign(32 * program.local_bytes, kPoison);
  const u32 threads = warp.machine().launch.threads - 32 * warp.index;
  warp.alive = threads >= 32 ? kAllLanes : (1u << threads) - 1;
  warp.paths = {{warp.alive, 0}};
  warp.now.agent = warp.block.cluster.new_agent();
  warp.tick();
}

int advance(Warp& warp, int limit) {
  const std::vector<Instruction>& instructions = warp.machine().program.instructions;
  int count = 0;
  for (size_t turn = 0; turn < warp.paths.size() && count < limit;) {
    Warp::Path& path = warp.paths[turn];
    path.awaits = nullptr;
    if (!execute(warp, path, instructions.at(path.next))) {
      ++turn;
      continue;
    }
    ++count, ++path.next, turn = 0;
    path.lanes &= warp.alive & ~warp.leaving;
    const bool split = warp.leaving || !path.lanes;
    if (warp.leaving) warp.paths.push_back({warp.leaving, warp.target});
    if (split || warp.paths.size() > 1) regroup(warp.paths);
  }
  return count;
}

}  // namespace sim
