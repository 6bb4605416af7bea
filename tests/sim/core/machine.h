// The state of a launch: warps, in blocks, in clusters.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <memory>
#include <random>
#include <typeindex>
#include <vector>

#include "core/hazards.h"
#include "core/program.h"

namespace sim {

struct Block;
struct Cluster;
class Machine;

enum class Space { kGeneric, kGlobal, kShared, kLocal, kParameter };

// Global addresses are the host's. The other spaces have these windows in the generic one.
constexpr u64 window(Space space) { return space <= Space::kGlobal ? 0 : u64(space) << 60; }

// In a shared address, the bits from here up hold a block's rank. A block's own have them too.
constexpr int kRankShift = 24;
constexpr u32 within_block(u32 address) { return address % (1 << kRankShift); }
constexpr u32 in_block(u32 rank, u32 address) { return within_block(address) | rank << kRankShift; }
constexpr u32 kFirstSharedAddress = 1024;  // the system keeps what lies below

// What an instruction family keeps for a warp, a block or a cluster.
struct FamilyState {
  virtual ~FamilyState() = default;
  // Called when the owner ends. Throws if something was left unfinished.
  virtual void check_finished() const {}
};

class FamilyStates {
 public:
  template <class State>
  State& get() {
    for (auto& [type, state] : states_) {
      if (type == &typeid(State)) return static_cast<State&>(*state);
    }
    states_.emplace_back(&typeid(State), std::make_unique<State>());
    return get<State>();
  }

  void check_finished() const {
    for (const auto& entry : states_) entry.second->check_finished();
  }

 private:
  std::vector<std::pair<const std::type_info*, std::unique_ptr<FamilyState>>> states_;
};

// How a register relates to the asynchronous instructions that name it.
struct RegisterState {
  Event busy_until;
  int line = 0;            // of the instruction that made it busy
  bool is_result = false;  // it may not even be read
  bool is_copy = false;    // of a busy register, and so free to be overwritten
  u32 written_after = 0;   // this many register fences
};

struct Warp {
  // Lanes that are at the same instruction.
  struct Path {
    Lanes lanes;
    int next;
    const char* awaits = nullptr;
    u64 detail = 0;
  };

  Block& block;
  int index;
  std::vector<std::array<u64, 32>> registers;
  std::vector<RegisterState> register_states;
  u32 register_fences = 1;
  std::vector<u8> local_memory;
  std::vector<Path> paths;
  Lanes alive = 0;
  Event now;
  Clock clock;
  FamilyStates states;
  u64 stuck_at = 0;          // Machine's count of progress when no path could move
  bool has_arrived = false;  // at a barrier, since Machine last looked

  // For the instruction that is running.
  Path* path = nullptr;
  int line = 0;
  Lanes leaving = 0;
  int target = 0;

  u64* operator[](Reg reg) { return registers[reg].data(); }
  Machine& machine() const;
  std::string name() const;

  // The instruction is tried again later. `detail` follows `what` in a report.
  void wait_for(const char* what, u64 detail) { path->awaits = what, path->detail = detail; }
  void jump(Lanes lanes, int instruction) { leaving = lanes, target = instruction; }

  // Hands what this warp has done, and seen, to whoever later joins `to`.
  void release(Clock& to) {
    to.join(clock);
    tick();
  }
  void tick() { clock.see(now = {now.agent, now.time + 1}); }

  // These check the bounds, and that `address` is a multiple of `alignment`.
  u8* memory(Space space, u64 address, u32 size, Use use, int lane, const void* stored = nullptr);
  u8* global(u64 address, u64 size, u32 alignment, Use use);
  u8* shared(u32 address, u32 size, u32 alignment, Use use, Route route, Event end,
             const Clock* known = nullptr);  // if less than `clock`
  Block& owner_of(u32 shared_address);
};

struct Block {
  Cluster& cluster;
  u32 index, rank;
  std::vector<u8> shared_memory;
  SharedHistory history;
  std::deque<Warp> warps;
  int running_warps = 0;
  FamilyStates states;
};

struct Cluster {
  Machine& machine;
  std::deque<Block> blocks;
  u32 agents = 0;
  FamilyStates states;

  u32 new_agent() { return agents++; }
};

// The effect of an asynchronous instruction.
class Task {
 public:
  Task(std::function<void()> effect, std::string origin)
      : effect_(std::move(effect)), origin_(std::move(origin)) {}
  void finish();  // does nothing the second time
  bool is_finished() const { return !effect_; }

 private:
  std::function<void()> effect_;
  std::string origin_;
};

struct Region {
  u64 address, size;
  bool writable;
};

enum class Completion { kImmediate, kLate, kRandom };

struct Launch {
  std::array<u32, 3> grid;
  u32 threads, cluster_size, shared_end;
  std::string parameters;
  std::vector<Region> regions;
};

struct Schedule {
  u64 seed;
  Completion completion;
  u32 starved_warps;  // a bit for each warp of a block: it runs only when no other can
  u32 resident_blocks;
  u64 most_instructions;
  // Asks for tcgen05.fence, for a wait before a load's registers are read, and for a proxy fence
  // before TMA overwrites what was read. Triton has none of those.
  bool strict_order;
};

// What a launch has done, over all its blocks.
struct Counts {
  u64 instructions = 0;  // of warps
  u64 loaded_bytes = 0;  // that TMA has read from global memory
  u64 mma_columns = 0;   // of tcgen05's MMAs, each for 128 rows and 32 bytes of K
};

class Machine {
 public:
  Machine(const Program& program, Launch launch, Schedule schedule)
      : program(program), launch(std::move(launch)), schedule(schedule), random_(schedule.seed) {}

  Counts run();
  std::shared_ptr<Task> defer(const Warp& warp, std::function<void()> effect);

  const Program& program;
  Launch launch;
  const Schedule schedule;
  Counts counts;

 private:
  void admit_clusters();
  Warp* pick_warp(bool starved);
  bool finish_a_task();
  void run_warp(Warp& warp);
  [[noreturn]] void report_stall(const char* kind) const;

  std::mt19937_64 random_;
  std::vector<std::unique_ptr<Cluster>> clusters_;
  std::vector<Warp*> warps_;
  std::vector<std::shared_ptr<Task>> tasks_;
  u32 next_block_ = 0;
  u64 progress_ = 1;
};

inline Machine& Warp::machine() const { return block.cluster.machine; }

// The other block of a pair, whose leader has the even rank.
inline Block& peer_of(Block& block) {
  if (block.cluster.blocks.size() % 2) fail("bad launch", "cta_group::2 needs clusters of pairs");
  return block.cluster.blocks[block.rank ^ 1];
}

// Gives a new warp its registers.
void start_warp(Warp& warp);
// Runs up to `limit` instructions, and returns how many ran.
int advance(Warp& warp, int limit);

}  // namespace sim
