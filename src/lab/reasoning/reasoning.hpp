#pragma once

// All that the program uses of this room.
#include "reasoning/jobs.hpp"
#include "reasoning/score_report.hpp"
