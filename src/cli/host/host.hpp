#pragma once

// All that the program uses of this room.
#include "cli/host/diagnosis.hpp"
#include "cli/host/downloader.hpp"
#include "cli/host/process.hpp"
