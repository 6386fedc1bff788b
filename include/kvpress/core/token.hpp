#pragma once

#include <cstdint>

namespace kvpress {

using TokenId = int32_t;

}  // namespace kvpress
