// Registers a new scorer, and checks it alone and under wrappers.
#include <iostream>
#include <kvpress/presses/builtin.hpp>
#include <kvpress/session/contract.hpp>

#include "fading_value.hpp"

int main() {
  kvpress::Registry registry = kvpress::builtin_presses();
  registry.add<FadingValuePress>();

  int faults = 0;
  for (const char* spec : {"fading_value", "adakv(fading_value(half_life=64))", "decoding(fading_value)"}) {
    for (const std::string& fault : kvpress::check_contract(registry, spec)) {
      std::cout << spec << " breaks " << fault << '\n';
      ++faults;
    }
  }
  return faults;
}
