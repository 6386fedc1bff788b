#pragma once

// All that the program uses of this room.
#include "eval/benchmark.hpp"
#include "eval/evaluation.hpp"
#include "eval/inspection.hpp"
#include "eval/sweep.hpp"
