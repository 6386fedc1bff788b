#pragma once

namespace kvpress::ops::cpu {

/// The Highway target that run-time dispatch picks on this machine.
const char* target_name();

}  // namespace kvpress::ops::cpu
