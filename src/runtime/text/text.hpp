#pragma once

// All that the program uses of this room.
#include "text/display.hpp"
#include "text/unicode.hpp"
