#pragma once

// All that the program uses of this room.
#include "store/driver.hpp"
#include "store/inputs.hpp"
