#pragma once

// All that the program uses of this room.
#include "sweep/benchmark.hpp"
#include "sweep/evaluation.hpp"
#include "sweep/inspection.hpp"
#include "sweep/sweep.hpp"
