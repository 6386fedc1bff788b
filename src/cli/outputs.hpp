#pragma once

#include "runs/runs.hpp"

namespace kvpress::cli {

using detail::Inputs;

}  // namespace kvpress::cli
