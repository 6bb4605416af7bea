// A number in the model that only a Blackwell could confirm. test_triton_blackwell.py gives each
// its wrong value in turn, and one of Triton's kernels then has to fail.
#pragma once

#include <map>
#include <string>

namespace sim {

class Rule {
 public:
  Rule(const char* name, int right, int wrong) : right_(right), wrong_(wrong) {
    all()[name] = this;
  }

  operator int() const { return is_broken ? wrong_ : right_; }

  static std::map<std::string, Rule*>& all() {
    static std::map<std::string, Rule*> rules;
    return rules;
  }

  bool is_broken = false;

 private:
  const int right_, wrong_;
};

}  // namespace sim
