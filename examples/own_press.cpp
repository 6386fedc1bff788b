// Registers three new scorers, and checks them alone and under wrappers.
#include <iostream>
#include <kvpress/presses/builtin.hpp>
#include <kvpress/session/contract.hpp>

#include "fading_attention.hpp"
#include "fading_value.hpp"
#include "peak_window.hpp"

int main() {
  kvpress::Registry registry = kvpress::builtin_presses();
  registry.add<FadingValuePress>();
  registry.add<PeakWindowPress>();
  registry.add<FadingAttentionPress>();

  int faults = 0;
  for (const std::string scorer : {"fading_value(half_life=64)", "peak_window", "fading_attention"}) {
    for (const std::string& spec : {scorer, "adakv(" + scorer + ")", "decoding(" + scorer + ")"}) {
      const std::vector<std::string> broken = kvpress::check_contract(registry, spec);
      if (broken.empty()) std::cout << spec << ": ok\n";
      for (const std::string& fault : broken) {
        std::cout << spec << " breaks " << fault << '\n';
        ++faults;
      }
    }
  }
  return faults;
}
