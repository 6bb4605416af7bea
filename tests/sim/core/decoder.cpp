#include "core/decoder.h"

#include <cfenv>

namespace sim {
namespace {

std::multimap<std::string, Decode>& registry() {
  static std::multimap<std::string, Decode> opcodes;
  return opcodes;
}

[[noreturn]] void refuse(const Statement& statement, std::string_view problem) {
  fail("unknown instruction", "<line ", statement.line, ">: ", problem);
}

}  // namespace

Family::Family(std::initializer_list<std::pair<std::string, Decode>> opcodes) {
  registry().insert(opcodes.begin(), opcodes.end());
}

Instruction decode(const Statement& statement) {
  const std::string& opcode = statement.opcode;
  for (size_t end = opcode.size(); end != opcode.npos; end = opcode.rfind('.', end - 1)) {
    for (auto [entry, last] = registry().equal_range(opcode.substr(0, end)); entry != last;
         ++entry) {
      Decoder decoder(statement, end);
      if ((decoder.instruction.action = entry->second(decoder))) {
        decoder.check_nothing_is_left();
        return std::move(decoder.instruction);
      }
    }
  }
  refuse(statement, "no family has it");
}

Decoder::Decoder(const Statement& statement, size_t known_prefix)
    : instruction{statement.line, statement.guard, statement.guard_negated}, statement_(statement) {
  const std::string& opcode = statement.opcode;
  for (size_t dot = known_prefix; dot < opcode.size();) {
    const size_t end = std::min(opcode.find('.', dot + 1), opcode.size());
    modifiers_.push_back(opcode.substr(dot + 1, end - dot - 1));
    dot = end;
  }
}

void Decoder::check(bool condition, std::string_view problem) const {
  if (!condition) refuse(statement_, problem);
}

void Decoder::check_nothing_is_left() const {
  if (!modifiers_.empty()) refuse(statement_, "." + modifiers_[0] + " is not modelled here");
  check(!has_operand(), "it has too many operands");
}

bool Decoder::take(std::string_view modifier) {
  const auto found = std::ranges::find(modifiers_, modifier);
  if (found == modifiers_.end()) return false;
  modifiers_.erase(found);
  return true;
}

std::string_view Decoder::take_any(Words modifiers) {
  for (const std::string_view modifier : modifiers) {
    if (take(modifier)) return modifier;
  }
  return {};
}

std::string_view Decoder::take_one(Words modifiers) {
  const std::string_view found = take_any(modifiers);
  if (found.empty())
    refuse(statement_, text("a modifier such as .", *modifiers.begin(), " is due"));
  return found;
}

void Decoder::require(Words modifiers) {
  for (const std::string_view modifier : modifiers) take_one({modifier});
}

std::string Decoder::take_starting_with(char letter) {
  const auto found = std::ranges::find(modifiers_, letter, [](auto& word) { return word[0]; });
  check(found != modifiers_.end(), "a modifier is missing");
  const std::string modifier = *found;
  modifiers_.erase(found);
  return modifier;
}

Type Decoder::type() {
  const auto found = std::ranges::find_if(modifiers_, find_type);
  check(found != modifiers_.end(), "a type is missing or unknown");
  const Type type = *find_type(*found);
  modifiers_.erase(found);
  return type;
}

Type Decoder::type(Words allowed) {
  const Type found = type();
  check(std::ranges::count(allowed, found.name), "that type is not modelled here");
  return found;
}

bool Decoder::is_on_floats() const {
  return std::ranges::any_of(modifiers_, [](auto& modifier) {
    const Type* type = find_type(modifier);
    return type && type->is_float();
  });
}

Space Decoder::space() {
  if (!take_any({"global", "const"}).empty()) return Space::kGlobal;
  if (!take_any({"shared", "shared::cta", "shared::cluster"}).empty()) return Space::kShared;
  if (take("local")) return Space::kLocal;
  return take_any({"param", "param::entry"}).empty() ? Space::kGeneric : Space::kParameter;
}

int Decoder::vector_size() { return take("v2") ? 2 : take("v4") ? 4 : 1; }

int Decoder::rounding(Words names) {
  const std::string_view name = take_any(names);
  if (name.empty()) return -1;
  if (name[1] == 'n') return FE_TONEAREST;
  return name[1] == 'z' ? FE_TOWARDZERO : name[1] == 'm' ? FE_DOWNWARD : FE_UPWARD;
}

const Operand& Decoder::operand(std::string_view kinds) {
  check(has_operand(), "an operand is missing");
  const Operand& found = statement_.operands[next_++];
  check(kinds.find(found.kind) != kinds.npos, "an operand is of a kind that is not modelled here");
  return found;
}

Reg Decoder::out() { return outs(1)[0]; }
Reg Decoder::in() { return ins(1)[0]; }

std::pair<Reg, Reg> Decoder::out_pair() {
  const std::vector<Reg>& registers = operand("rp").registers;
  instruction.writes.insert(instruction.writes.end(), registers.begin(), registers.end());
  return {registers[0], registers.size() > 1 ? registers[1] : kSink};
}

std::pair<Reg, bool> Decoder::in_predicate() {
  const Operand& found = operand("rcn");
  return {found.registers[0], found.kind == 'n'};
}

std::vector<Reg> Decoder::unchecked(size_t count) {
  const std::vector<Reg>& registers = operand("rcv").registers;
  check(!count || registers.size() == count, "an operand has the wrong number of registers");
  return registers;
}

std::vector<Reg> Decoder::outs(size_t count) {
  check(next_kind() != 'c', "a constant cannot be written");
  const std::vector<Reg> registers = unchecked(count);
  instruction.writes.insert(instruction.writes.end(), registers.begin(), registers.end());
  return registers;
}

std::vector<Reg> Decoder::ins(size_t count) {
  const std::vector<Reg> registers = unchecked(count);
  instruction.reads.insert(instruction.reads.end(), registers.begin(), registers.end());
  return registers;
}

i64 Decoder::constant() { return operand("c").value; }
int Decoder::label() { return operand("l").value; }

Address Decoder::address(size_t coordinates) {
  const Operand& found = operand("a");
  check(found.registers.size() == 1 + coordinates, "it has the wrong number of coordinates");
  return {found.registers[0], found.value, {found.registers.begin() + 1, found.registers.end()}};
}

u64 uniform(Warp& warp, Lanes lanes, Reg reg, int bits) {
  const u64 mask = ~0ull >> (64 - bits), value = warp[reg][std::countr_zero(lanes)] & mask;
  for_lanes(lanes, [&](int lane) {
    if ((warp[reg][lane] & mask) != value) fail("divergence", "the lanes disagree on an operand");
  });
  return value;
}

}  // namespace sim
