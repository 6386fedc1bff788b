#pragma once

// All that the program uses of this room.
#include "runs/driver.hpp"
#include "runs/inputs.hpp"
